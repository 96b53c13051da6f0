"""The loop with everything around it. Only `stop` and `reload_soon` may leave its thread."""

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
from dra_daemon.service.claim import Claim
from dra_daemon.service.control_socket import Asker, ControlSocket
from dra_daemon.service.desk import Desk
from dra_daemon.service.exporter import Exporter
from dra_daemon.service.instance import Note, is_upgrading, write_note
from dra_daemon.service.logs import Log
from dra_daemon.service.matches import Matches
from dra_daemon.service.notify import Notifier, Watchdog
from dra_daemon.service.observer import Observer
from dra_daemon.service.orders import Orders, amend, pool_notes
from dra_daemon.service.published import Published
from dra_daemon.service.recovery import RESTORED, restore_recorded
from dra_daemon.service.reports import status_report
from dra_daemon.service.steering import Steering
from dra_daemon.service.store import Store
from dra_daemon.service.text import counted, listed
from dra_daemon.service.threads import Saver
from dra_daemon.service.trial.wording import conclusion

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
        self._reload_error: str | None = None
        self._running = False
        self._opened = ExitStack()
        self._notifier = Notifier()
        self._saver = Saver(log)
        self._store = Store(launch.folders.state_dir, self._saver, log)
        matches = Matches.of_backend(launch.backend)
        self._steering = Steering(
            policy_file.config, launch.dry_run_flag, matches, self._store, log
        )
        self._published = Published(log)
        self._exporter = Exporter(self._saver, log)

    @property
    def _orders(self) -> Orders:
        return self._steering.orders

    def start(self) -> None:
        folders, opened = self._launch.folders, self._opened
        self._leave_note()
        opened.callback(self._published.close)
        with locating(self._file):
            self._loop = loop = Loop(
                self._backend,
                self._steering.first_config(self._backend.now_s()),
                observers=[self._after_look],
                models=self._store.load_models(),
                overrides=self._orders.overrides,
                backlog=self._published.backlogs,
            )
        self._observer = Observer(
            loop,
            self._log,
            self._notifier,
            self._saver,
            folders.state_dir,
            self._published.objectives,
        )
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
        keep_cpus = crashed or upgrading or self._holds_on_exit()
        let_go = self._let_go(keep_cpus)
        if self._orders.restored and not (crashed or upgrading):
            self._steering.orders = replace(self._orders, restored=False)
            self._store.save_orders(self._orders)
        self._steering.trials.cancel("dra stopped")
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
        trials = self._steering.trials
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
            conclusion(trials.latest) if trials.running and trials.latest else None,
        )
        notes = pool_notes(self._orders, self._wall_time_s())
        moves = tuple(self._observer.recent_moves)
        troubles = tuple(self._saver.failing.copy().values())
        return status_report(
            self._loop, self._observer.tally, self._published, notes, troubles, moves, service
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
                self._steering.reload(self._loop, policy_file.config, self._backend.now_s())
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
        known = {*self._loop.config.pools, *(pool.name for pool in self._loop.host.pools)}
        if request.pool not in {None, *known, *old.overrides.paused, *old.overrides.pins}:
            pools = ", ".join(sorted(known))
            raise DraError(f"there is no pool {request.pool!r}; the pools are {pools}")
        orders, event = amend(old, request, self._wall_time_s())
        if isinstance(request, protocol.Resume):
            self._loop.retake()
        elif orders == old:
            return "nothing to change"
        self._steering.obey(self._loop, orders, event.message)
        return self._done(event, asker)

    def restore(self, asker: Asker) -> str:
        self._steering.obey(self._loop, replace(self._orders, restored=True), "dra restore was run")
        if self._launch.has_undo_record:
            self._backend.restore()
        elif state_dir := self._launch.folders.state_dir:
            restore_recorded(state_dir)
        message = f"{RESTORED}; dra stays in dry-run until `dra resume`"
        return self._done(Event("restored", message), asker)

    def show_trial(self) -> protocol.TrialReport:
        if latest := self._steering.trials.latest:
            return latest
        raise DraError("there has been no trial; start one with `dra trial --for 2h`")

    def start_trial(self, request: protocol.StartTrial, asker: Asker) -> str:
        if self._orders.restored:
            raise DraError("dra is on hold since `dra restore`; run `dra resume` first")
        if self._launch.dry_run_flag or self._lacks_folders():
            raise DraError("this daemon may change nothing; run it as root, without --dry-run")
        trials = self._steering.trials
        event = trials.start(request, self._loop, self._backend.now_s(), self._wall_time_s())
        outcome = self._done(event, asker)
        self._steering.apply(self._loop)
        return outcome

    def cancel_trial(self, asker: Asker) -> str:
        if not self._steering.trials.cancel(f"asked by {asker.name}"):
            raise DraError("no trial is running")
        self._steering.apply(self._loop)
        return "cancelled"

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
            self._steering.follow(self._loop, self._published.objectives.latencies_s)
        except Exception as error:
            # Managing the host matters more than reporting on it.
            message = f"reporting failed, but dra carries on: {error!r}"
            fields = {"traceback": traceback.format_exc()}
            self._log(Event("reporting_failed", message, fields, "error"))

    def _save(self) -> None:
        self._store.save_models(self._loop.export_models())
        if "overrides" in self._saver.failing:
            self._store.save_orders(self._orders)

    def _lacks_folders(self) -> bool:
        return self._launch.backend != "simulated" and None in astuple(self._launch.folders)

    def _refuse_what_needs_a_restart(self, new: Config) -> None:
        old, launch = self._file.config, self._launch
        for key, changed in (
            ("backend", backend_name(new) != launch.backend),
            ("state_dir", new.state_dir != old.state_dir),
            ("runtime_dir", new.runtime_dir != old.runtime_dir),
            ("dry_run", self._lacks_folders() and not (new.dry_run or launch.dry_run_flag)),
        ):
            if changed:
                raise PolicyKeyError((key,), "changing this needs `systemctl restart dra`")

    def _configure(self) -> None:
        config = self._file.config
        for subject in ("history", "metrics"):  # They may now be off, or go elsewhere.
            self._saver.failing.pop(subject, None)
        self._watchdog.expect_looks_every(config.interval)
        self._published.configure(config)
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

    def _holds_on_exit(self) -> bool:
        """Under a policy in dry-run, any setting is a trial's, and must not outlast it."""
        return self._file.config.on_exit == "hold" and not self._file.config.dry_run

    def _leave_note(self, stopping: bool = False) -> None:
        folders = self._launch.folders
        if folders.runtime_dir and folders.state_dir:
            hold = self._holds_on_exit()
            write_note(folders.runtime_dir, Note(str(folders.state_dir), hold, stopping))

    def _wall_time_s(self) -> float:
        """On the backend's clock, which may be virtual."""
        if last := self._loop.last:
            return last.sample.wall_time_s + self._backend.now_s() - last.sample.time_s
        return time.time()
