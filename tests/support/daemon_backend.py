"""A simulated host that keeps an undo record, as real backends do, for `backend: recorded`.

It takes orders from files beside its state folder: `crash`, `hang`, `fail-attach`,
`fail-restore`, `lacks-*`.
"""

import time

from msgspec.structs import replace

from dra_daemon.backends.undo import Original, UndoRecord
from dra_daemon.errors import DraError
from dra_sim.backend import SimulatedBackend


class RecordedBackend(SimulatedBackend):
    def __init__(self, state_dir):
        super().__init__(state_dir)
        self._undo = UndoRecord(state_dir, "recorded", "boot")
        self._orders = state_dir.parent

    def attach(self, config):
        if (order := self._orders / "fail-attach").exists():
            order.unlink()
            raise RuntimeError("told to fail once")
        self._live = not config.dry_run
        if self._live:
            self._undo.remember(Original("web", resource, {}) for resource in ("cpu", "memory"))
        else:
            self.restore()
        lacks = tuple(path.name for path in self._orders.glob("lacks-*"))
        return replace(super().attach(config), lacks=lacks)

    def sample(self):
        if (self._orders / "crash").exists():
            raise RuntimeError("told to crash")
        while (self._orders / "hang").exists():
            (self._orders / "hung").touch()
            time.sleep(0.05)
        return super().sample()

    def submit(self, change):
        assert self._live, "a dry run wrote"
        super().submit(change)

    def restore(self, keep_cpus=False):
        if (self._orders / "fail-restore").exists():
            raise DraError("told to fail")
        super().restore(keep_cpus)
        self._undo.forget(key for key in self._undo.originals if not keep_cpus or key[1] != "cpu")
