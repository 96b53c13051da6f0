"""Carries requests from the socket's threads to the loop's, and the answers back."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Protocol

from dra_daemon.errors import DraError
from dra_daemon.service import protocol
from dra_daemon.service.control_socket import Asker
from dra_daemon.service.store import Store
from dra_daemon.service.threads import Saver

_READ_TIMEOUT_S = 5.0
_CHANGE_TIMEOUT_S = 25.0
_SAVE_TIMEOUT_S = 3.0


class Answers(Protocol):
    def status(self) -> protocol.StatusReport: ...
    def explain(self) -> protocol.Explanation: ...
    def flush_history(self) -> None: ...
    def show_trial(self) -> protocol.TrialReport: ...
    def start_trial(self, request: protocol.StartTrial, asker: Asker) -> str: ...
    def cancel_trial(self, asker: Asker) -> str: ...
    def reload(self, asker: Asker) -> str: ...
    def restore(self, asker: Asker) -> str: ...
    def override(self, request: protocol.Override, asker: Asker) -> str: ...


class Desk:
    def __init__(
        self,
        daemon: Answers,
        call_soon: Callable[[Callable[[], None]], None],
        is_current: Callable[[], bool],
        store: Store,
        saver: Saver,
    ) -> None:
        self._daemon, self._call_soon, self._is_current = daemon, call_soon, is_current
        self._store, self._saver = store, saver
        self._lock = threading.Lock()
        self._closed = False
        self._waiting: dict[Future[object], Callable[[], object]] = {}
        self._reports: set[Future[object]] = set()

    def answer(self, request: protocol.Request, asker: Asker) -> object:
        """On a client's thread. Raises TimeoutError if the loop is stuck or has ended."""
        daemon = self._daemon
        match request:
            case protocol.Status():
                return self._on_loop(daemon.status, is_report=True)
            case protocol.Explain():
                return self._on_loop(daemon.explain, is_report=True)
            case protocol.Flush():
                self._on_loop(daemon.flush_history, is_report=True)
                self._saver.wait(_SAVE_TIMEOUT_S)
                return "flushed"
            case protocol.ShowTrial():
                return self._on_loop(daemon.show_trial, is_report=True)
            case protocol.StartTrial():
                return self._on_loop(partial(daemon.start_trial, request, asker))
            case protocol.CancelTrial():
                return self._on_loop(partial(daemon.cancel_trial, asker))
            case protocol.Reload():
                return self._on_loop(partial(daemon.reload, asker))
            case protocol.Restore():
                outcome = self._on_loop(partial(daemon.restore, asker))
            case _:
                outcome = self._on_loop(partial(daemon.override, request, asker))
        if self._store.orders_are_durable(_SAVE_TIMEOUT_S):
            return outcome
        return f"{outcome}; this could not be saved, so a restart will forget it"

    def answer_waiting(self) -> None:
        """On the loop's thread. A report waits for a look that shows the latest change."""
        for future in self._waiting.copy():
            if future in self._reports and not self._is_current():
                continue
            with self._lock:
                work = self._waiting.pop(future, None)
            if work and future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except DraError as error:
                    future.set_exception(error)
                except Exception as error:
                    future.set_exception(DraError(f"the daemon could not do it: {error!r}"))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for future in self._waiting:
                future.cancel()

    def _on_loop(self, work: Callable[[], object], is_report: bool = False) -> object:
        future: Future[object] = Future()
        try:
            with self._lock:
                if self._closed:
                    raise TimeoutError
                if is_report:
                    self._reports.add(future)
                self._waiting[future] = work
                self._call_soon(self.answer_waiting)
            try:
                return future.result(_READ_TIMEOUT_S if is_report else _CHANGE_TIMEOUT_S)
            except TimeoutError:
                if future.cancel():
                    raise
                return future.result()
        except CancelledError:
            raise TimeoutError from None
        finally:
            with self._lock:
                self._waiting.pop(future, None)
                self._reports.discard(future)
