import tempfile
from pathlib import Path

import pytest

from support.daemon import Site


@pytest.fixture
def site(monkeypatch):
    # Socket paths are short, and other users must be able to reach them.
    with tempfile.TemporaryDirectory(prefix="dra-") as folder:
        Path(folder).chmod(0o755)
        site = Site(Path(folder))
        monkeypatch.syspath_prepend(folder)
        yield site
        site.close()
