"""The guest's disk images, cached by a hash of what goes into them, and the files carried in."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "dra-guest"
SITE = "opt/dra/lib/python3.11/site-packages"
TOOLS = ("pytest", "hatchling")
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}


def call(*command, **options):
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr, **options)


def clocked(shift):
    """guest.sh's variables for a clock that counts instructions, whatever else the host does."""
    return {
        "GUEST_THREAD": "single",
        "GUEST_BOOT_LIMIT": "400",
        "GUEST_QEMU_ARGS": f"-icount shift={shift},sleep=off",
    }


def base():
    """Debian, its kernels and QEMU: the folder that guest.sh calls GUEST_DIR."""
    lines = (HERE / "packages.txt").read_text().splitlines()
    packages = ",".join(line for line in lines if line and not line.startswith("#"))
    script = (HERE / "guest.sh").read_text().partition("\nrun() {")[0].partition("\nset -")[2]

    def build(folder):
        call("apt-get", "-qq", "update")
        variables = {"GUEST_DIR": str(folder), "GUEST_PACKAGES": packages}
        call(HERE / "guest.sh", "build", env=os.environ | variables)

    return _cached("base", [packages, script], build)


def wheels():
    """`wheels/` holds all that installing and testing dra need; `tools/` can build its wheel."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    building = project["build-system"]["requires"]
    running = project["project"]["dependencies"]
    wanted = [
        *building,
        *running,
        *project["project"]["optional-dependencies"]["systemd"],
        "pytest",
    ]

    def build(folder):
        call(sys.executable, "-m", "venv", folder / "tools")
        pip = (folder / "tools/bin/python", "-m", "pip", "-q", "--disable-pip-version-check")
        # Debian's pip otherwise builds with the venv's setuptools, which cannot make wheels.
        call(*pip, "wheel", "--use-pep517", "--wheel-dir", folder / "wheels", *wanted)
        call(*pip, "install", "--no-index", "--find-links", folder / "wheels", *building)

    return _cached("wheels", wanted, build)


def installed():
    """An image on which install.sh has run natively, since emulated it takes minutes.

    dra's own code is then taken out, so that only the code under test can run.
    """
    debian, downloads = base(), wheels()

    def build(folder):
        root = folder / "root"
        call("cp", "-al", debian / "root", root)
        shutil.copytree(downloads / "wheels", root / "wheels")
        copy_source(root / "src")
        variables = OFFLINE | {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"}
        call("chroot", root, "/src/deploy/install.sh", env=variables)
        pip = ("/opt/dra/bin/python", "-m", "pip", "-q")
        call("chroot", root, *pip, "install", *TOOLS, env=variables)
        for path in (root / "src", *(root / SITE).glob("dra[_-]*")):
            shutil.rmtree(path)
        call(HERE / "guest.sh", "image", root, folder / "root.img")
        shutil.rmtree(root)

    parts = [debian.name, downloads.name, *TOOLS, (PROJECT / "deploy/install.sh").read_text()]
    return _cached("installed", parts, build) / "root.img"


def copy_source(target):
    """The work tree, without what git ignores."""
    listing = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in subprocess.check_output(listing, cwd=PROJECT, text=True).split("\0"):
        if (PROJECT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(PROJECT / name, target / name)


def add_compiled_code(stage):
    """Put the wheel of `stage/src`, and the units, where install.sh would."""
    python, built = wheels() / "tools/bin/python", stage / "src/dist"
    build = (python, "-m", "hatchling", "build", "-t", "wheel", "-d", built)
    call(*build, cwd=stage / "src", stderr=subprocess.DEVNULL)
    shutil.unpack_archive(next(built.glob("*.whl")), stage / SITE, "zip")
    for data in (stage / SITE).glob("*.data"):
        shutil.copytree(data / "data", stage / "opt/dra", dirs_exist_ok=True)
        shutil.rmtree(data)
    shutil.rmtree(built)
    call(python, "-m", "compileall", "-q", "-s", stage, "-p", "/", stage / SITE)
    (stage / "etc/systemd/system").mkdir(parents=True)
    for unit in (stage / "src/deploy").glob("*.service"):
        shutil.copy(unit, stage / "etc/systemd/system")


def _cached(kind, parts, build):
    key = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]
    folder = CACHE / f"{kind}-{key}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{kind}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            print(f"Building {folder}", file=sys.stderr)
            # The one before stays, as a guest may be running from it.
            earlier = sorted(CACHE.glob(f"{kind}-*"), key=lambda path: path.stat().st_mtime)
            for path in {*earlier[:-1], *({folder} & {*earlier})}:
                call("rm", "-rf", "--one-file-system", path)
            folder.mkdir()
            build(folder)
            (folder / "complete").touch()
    return folder
