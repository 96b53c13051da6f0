from pathlib import Path

import pytest

from support.guest import Guest


def pytest_collection_modifyitems(items):
    # These tests rewrite units and cgroups, so they must never run on a real machine.
    if not Path("/usr/local/sbin/guest-job").exists():
        for item in items:
            if item.path.is_relative_to(Path(__file__).parent):
                raise pytest.UsageError("guest tests run only through tests/guest/run.sh")


@pytest.fixture
def guest():
    guest = Guest()
    yield guest
    guest.clean_up()
