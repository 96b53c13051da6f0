"""How install.sh picks a Python and its packages. The guest tests run the rest of it."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "deploy" / "install.sh"
NEW = f"python3.{sys.version_info.minor}"


def prepare(folder, pythons, manager, **variables):
    """Run the script's first steps where only these programs exist."""
    programs = {"python3": "exit 1", manager: 'echo "$@"'}
    programs |= dict.fromkeys(pythons, f'exec {sys.executable} "$@"')
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    text = SCRIPT.read_text()
    functions = text[text.index("warn()") : text.index("install_dra()")]
    return subprocess.run(
        ["/bin/sh", "-euc", f"{functions}find_python; install_build_tools"],
        env={"PATH": str(folder), **variables},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize(
    ("python", "manager", "package"),
    [
        ("python3", "dnf", "python3-devel"),
        (NEW, "dnf", f"{NEW}-devel"),
        (NEW, "apt-get", f"{NEW}-venv"),
    ],
)
def test_the_headers_are_those_of_the_python_that_is_new_enough(tmp_path, python, manager, package):
    assert package in prepare(tmp_path, [python], manager).stdout.split()


def test_an_old_python_is_refused_before_anything_is_installed(tmp_path):
    alone = prepare(tmp_path, [], "dnf")
    chosen = prepare(tmp_path, [NEW], "dnf", PYTHON="python3")
    assert (alone.returncode, alone.stdout, chosen.returncode, chosen.stdout) == (1, "", 1, "")
    assert "Install the package python3.11" in alone.stderr
    assert "PYTHON=python3 is not" in chosen.stderr
