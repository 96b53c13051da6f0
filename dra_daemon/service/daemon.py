"""The loop with everything around it. Only `stop` and `reload_soon` may leave its thread."""

import math
import os
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple, replace

from dra_daemon import __version__
from dra_daemon.backends.interface import Backend
from dra_daemon.backends.registry import backend_name
from dra_daemon.config.load import PolicyFile, load, locating
from dra_daemon.config.schema import Config
from dra_daemon.control.look import Look
from dra_daemon.control.loop import Loop
from dra_daemon.errors import DraError, PolicyKeyError
from dra_daemon.events import Event
from dra_daemon.service import protocol
from dra_daemon.service.backlog import Backlogs
from dra_daemon.service.claim import Claim
from dra_daemon.service.control_socket import Asker, ControlSocket
from dra_daemon.service.desk import Desk
from dra_daemon.service.exporter import Exporter
from dra_daemon.service.instance import Note, is_upgrading, write_note
from dra_daemon.service.logs import Log
from dra_daemon.service.notify import Notifier, Watchdog
from dra_daemon.service.observer import Observer
from dra_daemon.service.orders import Orders, amend, pool_notes
from dra_daemon.service.recovery import RESTORED, restore_recorded
from dra_daemon.service.reports import status_report
from dra_daemon.service.store import Store
from dra_daemon.service.text import counted, listed
from dra_daemon.service.threads import Saver

SAVE_MODELS_EVERY_S = 300.0
_SAVE_AT_EXIT_S = 10.0
_SIGHUP = Asker("SIGHUP")


class Launch(Struct, frozen=True):
    """What no reload can change."""

    config_path: Path
    backend: str
    dry_run_flag: bool
    has_undo_record: bool
    folders: Claim


class Daemon:
    def __init__(self, launch: Launch, policy_file: PolicyFile, backend: Backend, log: Log) -> None:
        self._launch, self._file, self._backend, self._log = launch, policy_file, backend, log
        self._started_s = time.monotonic()
        self._models_due_s = backend.now_s() + SAVE_MODELS_EVERY_S
        self._pin_ends_s = -math.inf
        self._reload_error: str | None = None
        self._running = False
        self._opened = ExitStack()
        self._notifier = Notifier()
        self._saver = Saver(log)
        self._store = Store(launch.folders.state_dir, self._saver, log)
        self._orders = self._store.load_orders()
        self._backlogs = Backlogs(log)
        self._exporter = Exporter(self._saver, log)

    def start(self) -> None:
        folders, opened = self._launch.folders, self._opened
        self._leave_note()
        opened.callback(self._backlogs.close)
        with locating(self._file):
            self._loop = loop = Loop(
                self._backend,
                self._effective(self._file.config, self._orders),
                observers=[self._after_look],
                models=self._store.load_models(),
                overrides=self._orders.overrides,
                backlog=self._backlogs,
            )
        self._observer = Observer(loop, self._log, self._notifier, self._saver, folders.state_dir)
        self._desk = Desk(self, loop.call_soon, self._observer.is_current, self._store, self._saver)
        opened.callback(self._desk.close)
        self._watchdog = Watchdog(self._notifier, loop.call_soon)
        opened.callback(self._watchdog.close)
        self._running = True
        self._announce()
        self._configure()
        if folders.runtime_dir:
            try:
                opened.callback(ControlSocket(folders.runtime_dir, self._desk.answer).close)
            except OSError as error:
                message = f"commands cannot reach dra: no socket in {folders.runtime_dir}: {error}"
                self._log(Event("socket_unavailable", message, level="warning"))
        self._notifier.send("READY=1", f"STATUS={loop.status().mode}, taking the first sample")
        self._watchdog.feed()

    def run(self, duration_s: float | None) -> None:
        self._loop.run(duration_s)

    def stop(self) -> None:
        self._loop.stop()

    def reload_soon(self) -> None:
        def reload() -> None:
            with suppress(DraError):
                self.reload(_SIGHUP)

        self._loop.call_soon(reload)

    def finish(self, crashed: bool) -> bool:
        """Let go of the host first, then save. Returns whether letting go worked."""
        runtime_dir = self._launch.folders.runtime_dir
        upgrading = bool(runtime_dir and is_upgrading(runtime_dir))
        if not crashed:
            self._notifier.send("STOPPING=1", "STATUS=stopping")
            self._leave_note(stopping=True)
        with suppress(OSError):
            self._opened.close()
        keep_cpus = crashed or upgrading or self._file.config.on_exit == "hold"
        let_go = self._let_go(keep_cpus)
        if self._orders.restored and not (crashed or upgrading):
            self._orders = replace(self._orders, restored=False)
            self._store.save_orders(self._orders)
        if self._running:
            self._save()
            self._observer.flush()
        self._exporter.close()
        self._notifier.close()
        self._saver.close(_SAVE_AT_EXIT_S)
        self._log.sum_up(early=True)
        if let_go and not crashed:
            outcome = (
                "CPU lists and weights stay" if keep_cpus else "the original settings are in force"
            )
            self._log(Event("stopped", f"stopped; {outcome}", {"kept_cpus": keep_cpus}))
        return let_go

    def status(self) -> protocol.StatusReport:
        service = protocol.ServiceReport(
            __version__,
            os.getpid(),
            self._launch.backend,
            time.monotonic() - self._started_s,
            str(self._file.files[0]),
            self._file.digest,
            self._reload_error,
            self._orders.restored,
            self._observer.looks,
            self._log.counts(),
            dict(self._observer.move_counts),
        )
        notes = pool_notes(self._orders, self._wall_time_s())
        moves = tuple(self._observer.recent_moves)
        troubles = tuple(self._saver.failing.copy().values())
        return status_report(
            self._loop, self._observer.tally, self._backlogs, notes, troubles, moves, service
        )

    def explain(self) -> protocol.Explanation:
        return self._observer.explanation()

    def flush_history(self) -> None:
        self._observer.flush()

    def reload(self, asker: Asker) -> str:
        try:
            policy_file = load(self._launch.config_path)
            with locating(policy_file):
                self._refuse_what_needs_a_restart(policy_file.config)
                self._loop.reload(self._effective(policy_file.config, self._orders))
        except Exception as error:  # Whatever the fault, the loop has changed nothing.
            cause = str(error) if isinstance(error, DraError | OSError) else repr(error)
            self._reload_error = cause
            message = f"kept the old policy: {cause}"
            self._log(Event("reload_failed", message, asker.fields(), "error"), limited=False)
            self._exporter.publish_soon()
            refusal = DraError(f"{cause}\nThe old policy stays in force.")
            refusal.exit_code = getattr(error, "exit_code", refusal.exit_code)
            raise refusal from None
        self._file, self._reload_error = policy_file, None
        self._configure()
        self._leave_note()
        message = f"reloaded {policy_file.files[0]}; mode is {self._loop.status().mode}"
        return self._done(Event("reloaded", message, {"digest": policy_file.digest}), asker)

    def override(self, request: protocol.Override, asker: Asker) -> str:
        old = self._orders
        known = {*self._file.config.pools, *(pool.name for pool in self._loop.host.pools)}
        if request.pool not in {None, *known, *old.overrides.paused, *old.overrides.pins}:
            pools = ", ".join(sorted(known))
            raise DraError(f"there is no pool {request.pool!r}; the pools are {pools}")
        orders, event = amend(old, request, self._wall_time_s())
        if orders == old:
            return "nothing to change"
        self._obey(orders)
        return self._done(event, asker)

    def restore(self, asker: Asker) -> str:
        self._obey(replace(self._orders, restored=True))
        if self._launch.has_undo_record:
            self._backend.restore()
        elif state_dir := self._launch.folders.state_dir:
            restore_recorded(state_dir)
        message = f"{RESTORED}; dra stays in dry-run until `dra resume`"
        return self._done(Event("restored", message), asker)

    def _obey(self, orders: Orders) -> None:
        if orders.restored != self._orders.restored:
            self._loop.switch_to(self._effective(self._file.config, orders))
        if orders.overrides != self._orders.overrides:
            self._loop.override(orders.overrides)
        self._orders, self._pin_ends_s = orders, -math.inf
        self._store.save_orders(orders)

    def _done(self, event: Event, asker: Asker) -> str:
        message = f"{event.message} (asked by {asker.name})"
        signed = Event(event.name, message, {**event.fields, **asker.fields()})
        self._log(signed, limited=False)
        self._observer.remember(signed, self._wall_time_s())
        self._exporter.publish_soon()
        return event.message

    def _after_look(self, look: Look) -> None:
        self._watchdog.feed()
        try:
            self._observer.see(look)
            if look.events and any(event.name == "models_discarded" for event in look.events):
                self._store.keep_refused_models()
            if look.sample.time_s >= self._models_due_s:
                self._models_due_s = look.sample.time_s + SAVE_MODELS_EVERY_S
                self._save()
            if time.monotonic() >= self._exporter.due_s:
                self._exporter.publish(self.status)
            self._desk.answer_waiting()
            if look.sample.wall_time_s >= self._pin_ends_s:
                self._expire_pins(look.sample.wall_time_s)
        except Exception as error:
            # Managing the host matters more than reporting on it.
            message = f"reporting failed, but dra carries on: {error!r}"
            fields = {"traceback": traceback.format_exc()}
            self._log(Event("reporting_failed", message, fields, "error"))

    def _save(self) -> None:
        self._store.save_models(self._loop.export_models())
        if "overrides" in self._saver.failing:
            self._store.save_orders(self._orders)

    def _expire_pins(self, now_s: float) -> None:
        old = self._orders.overrides
        new = old.in_force(now_s)
        for pool in old.pins.keys() - new.pins.keys():
            self._log(Event("pin_expired", f"{pool}'s pin has run out", {"pool": pool}))
        if new != old:
            self._obey(replace(self._orders, overrides=new))
        self._pin_ends_s = min(
            (pin.until_s or math.inf for pin in new.pins.values()), default=math.inf
        )

    def _effective(self, config: Config, orders: Orders) -> Config:
        return replace(
            config, dry_run=config.dry_run or self._launch.dry_run_flag or orders.restored
        )

    def _refuse_what_needs_a_restart(self, new: Config) -> None:
        old, launch = self._file.config, self._launch
        folderless = launch.backend != "simulated" and None in astuple(launch.folders)
        for key, changed in (
            ("backend", backend_name(new) != launch.backend),
            ("state_dir", new.state_dir != old.state_dir),
            ("runtime_dir", new.runtime_dir != old.runtime_dir),
            ("dry_run", folderless and not (new.dry_run or launch.dry_run_flag)),
        ):
            if changed:
                raise PolicyKeyError((key,), "changing this needs `systemctl restart dra`")

    def _configure(self) -> None:
        config = self._file.config
        for subject in ("history", "metrics"):  # They may now be off, or go elsewhere.
            self._saver.failing.pop(subject, None)
        self._watchdog.expect_looks_every(config.interval)
        self._backlogs.configure(config)
        self._exporter.configure(config.metrics)

    def _announce(self) -> None:
        host, status, launch = self._loop.host, self._loop.status(), self._launch
        message = (
            f"dra {__version__} started {status.mode}: {counted(len(host.pools), 'pool')} on "
            f"{counted(len(host.cpus), 'CPU')}, backend {launch.backend}, policy {status.policy}"
        )
        exclusive = [pool.name for pool in status.pools if pool.exclusive and pool.max_cpus]
        message += f"; exclusive pools: {listed(exclusive, 8) or 'none'}"
        if self._orders.restored:
            message += "; in dry-run since `dra restore`, until `dra resume`"
        fields = {"version": __version__, "mode": status.mode, "backend": launch.backend}
        fields |= {"policy": status.policy, "digest": self._file.digest}
        fields["exclusive"] = ", ".join(exclusive)
        self._log(Event("started", message, fields))

    def _let_go(self, keep_cpus: bool) -> bool:
        try:
            if self._launch.has_undo_record:
                self._backend.restore(keep_cpus)
        except Exception as error:
            message = f"could not restore every setting: {error}; run `dra restore`"
            self._log(Event("restore_failed", message, level="error"))
            return False
        return True

    def _leave_note(self, stopping: bool = False) -> None:
        folders = self._launch.folders
        if folders.runtime_dir and folders.state_dir:
            hold = self._file.config.on_exit == "hold"
            write_note(folders.runtime_dir, Note(str(folders.state_dir), hold, stopping))

    def _wall_time_s(self) -> float:
        """On the backend's clock, which may be virtual."""
        if last := self._loop.last:
            return last.sample.wall_time_s + self._backend.now_s() - last.sample.time_s
        return time.time()
