"""Work that must stay off the loop's thread."""

import signal
import threading
from collections.abc import Callable

from dra_daemon.events import Event


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """Start a thread that takes no signals: only those to the main thread end the loop's wait."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGINT, signal.SIGTERM})
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


class Saver:
    """Writes files in the background. A hung disk piles nothing up: one job waits per subject."""

    def __init__(self, log: Callable[[Event], object]) -> None:
        self._log = log
        self._changed = threading.Condition()
        self._jobs: dict[str, Callable[[], object]] = {}
        self._busy = False
        self._closed = False
        self.failing: dict[str, str] = {}
        """The complaint about each subject whose last write failed."""
        start_thread("saver", self._work)

    def save(self, subject: str, job: Callable[[], object]) -> None:
        with self._changed:
            self._jobs[subject] = job
            self._changed.notify_all()

    def wait(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not (self._jobs or self._busy), timeout_s)

    def close(self, timeout_s: float) -> None:
        self.wait(timeout_s)
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if self._closed:
                    return
                subject = next(iter(self._jobs))
                job = self._jobs.pop(subject)
                self._busy = True
            self._attempt(subject, job)

    def _attempt(self, subject: str, job: Callable[[], object]) -> None:
        try:
            job()
        except Exception as error:
            complaint = f"cannot save the {subject}: {error}"
            if subject not in self.failing:
                message = f"{complaint}; dra carries on and will try again"
                self._log(Event("save_failed", message, {"subject": subject}, "warning"))
            self.failing[subject] = complaint
        else:
            if self.failing.pop(subject, None):
                self._log(Event("save_recovered", f"saved the {subject}", {"subject": subject}))
