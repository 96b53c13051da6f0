import pytest

from dra_daemon.control.loop import Loop
from support.machine import MachineBackend, policy_file


class Daemon:
    """The loop on a machine, with the events it has raised."""

    def __init__(self, folder, machine, policy_text, exclusive=True, **options):
        self.folder, self.events, self.looks, self.exclusive = folder, [], 0, exclusive
        self.backend = MachineBackend(folder, machine)
        config = policy_file(folder, policy_text, exclusive)
        self.loop = Loop(self.backend, config, observers=[self._observe], **options)
        self.run = self.loop.run

    def _observe(self, look):
        self.looks += 1
        self.events += look.events

    def reload(self, policy_text):
        self.loop.reload(policy_file(self.folder, policy_text, self.exclusive))

    def named(self, name):
        return [event for event in self.events if event.name == name]


@pytest.fixture
def start(tmp_path):
    daemons = []

    def start_daemon(machine, policy_text, **options):
        daemons.append(Daemon(tmp_path, machine, policy_text, **options))
        return daemons[-1]

    yield start_daemon
    for daemon in daemons:
        daemon.backend.close()
