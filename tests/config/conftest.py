import pytest

from dra_daemon.config.load import load


@pytest.fixture
def write(tmp_path):
    def write_file(text, name="dra.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_file


@pytest.fixture
def read(write):
    return lambda text: load(write(text)).config
