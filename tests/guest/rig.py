"""Boot the guests that boots/ describes, one at a time, and run their tests."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import images

INSTALLS = {
    "quick": "",
    # To pip, 0 means "without build isolation", which would take half a minute to set up.
    "script": "rm -f /etc/systemd/system/dra*.service /opt/dra/bin/dra /usr/local/bin/dra\n"
    "PIP_NO_BUILD_ISOLATION=0 sudo --preserve-env deploy/install.sh",
    "none": "",
}


@dataclass
class Boot:
    """One file of boots/. README.md describes the keys."""

    name: str
    tests: list[str]
    smp: str = "8"
    memory_mb: int = 2048
    numa: bool = False
    cgroup_v1: bool = False
    kernel_args: str = ""
    kernels: list[str] = field(default_factory=lambda: ["6.1", "6.12"])
    install: str = "quick"
    prepare: str = ""
    setup: str = ""
    slow: bool = False
    limit_s: int = 1800


def parse_arguments(known):
    parser = argparse.ArgumentParser(
        "run.sh", description=__doc__, epilog="Arguments after -- go to pytest."
    )
    parser.add_argument("boots", nargs="*", metavar="BOOT", help=f"of {', '.join(known)}")
    parser.add_argument("--full", action="store_true", help="add slow tests and every kernel")
    parser.add_argument("--kernel", help="only this kernel, such as 6.12")
    parser.add_argument("--quick", action="store_true", help="copy dra in, skipping install.sh")
    parser.add_argument(
        "--clocked",
        type=int,
        metavar="SHIFT",
        help="run on one host core, on a clock that counts 2^SHIFT ns an instruction",
    )
    parser.add_argument("--command", help="run this shell command in /src instead of the tests")
    parser.add_argument("--carry", type=Path, action="append", default=[], help="copy to /carry")
    parser.add_argument("--out", type=Path, help="copy the guest's /out and console log here")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_intermixed_args(words[:split])
    arguments.pytest = words[split + 1 :]
    if unknown := set(arguments.boots) - set(known):
        parser.error(f"no boot {', '.join(unknown)}; there are {', '.join(known)}")
    if arguments.command and len(arguments.boots) != 1:
        parser.error("--command needs one boot")
    return arguments


def job(boot, install, arguments):
    python = "python3" if install == "none" else "/opt/dra/bin/python"
    chosen = any(word.startswith("tests/") for word in arguments.pytest)
    pytest = [
        python,
        "-P",
        "-m",
        "pytest",
        "-v",
        "--color=no",
        "--durations=10",
        "-p",
        "no:cacheprovider",
    ]
    pytest += [] if arguments.full else ["-m", "not slow"]
    pytest += [*([] if chosen else boot.tests), *arguments.pytest]
    exports = " ".join(f"{name}={value}" for name, value in images.OFFLINE.items())
    steps = ["set -e", f"export {exports}", INSTALLS[install], boot.setup, "set +e"]
    return "\n".join([*steps, arguments.command or shlex.join(pytest)])


def run(boot, kernel, arguments, stage):
    install = "quick" if arguments.quick and boot.install == "script" else boot.install
    images.copy_source(stage / "src")
    (stage / "carry").mkdir()
    for path in arguments.carry:
        shutil.copy2(path, stage / "carry")
    if boot.prepare:
        variables = {"CARRY": str(stage / "carry"), "WHEELS": str(images.wheels() / "wheels")}
        images.call("bash", "-ec", boot.prepare, cwd=images.PROJECT, env=os.environ | variables)
    command = [images.HERE / "guest.sh", "run", "-d", stage, "-c", boot.smp, "-m", boot.memory_mb]
    command += ["-k", kernel, "-a", boot.kernel_args, "-t", boot.limit_s]
    command += ["-n"] * boot.numa + ["-1"] * boot.cgroup_v1
    if arguments.out:
        command += ["-o", arguments.out / f"{boot.name}-{kernel}"]
    if install == "none":
        shutil.copytree(images.wheels() / "wheels", stage / "wheels")
    else:
        command += ["-i", images.installed()]
    if install == "quick":
        images.add_compiled_code(stage)
    words = [*map(str, command), job(boot, install, arguments)]
    variables = {"GUEST_DIR": str(images.base())}
    if arguments.clocked is not None:
        variables |= images.clocked(arguments.clocked)
    return subprocess.call(words, env=os.environ | variables)


def main():
    os.umask(0o022)
    files = {path.stem: path for path in sorted((images.HERE / "boots").glob("*.toml"))}
    arguments = parse_arguments(files)
    results = []
    for name in arguments.boots or files:
        boot = Boot(name, **tomllib.loads(files[name].read_text()))
        if boot.slow and not (arguments.full or arguments.boots):
            continue
        kernels = boot.kernels if arguments.full and not arguments.command else boot.kernels[:1]
        if arguments.kernel:
            kernels = [arguments.kernel] if arguments.kernel in boot.kernels else []
        for kernel in kernels:
            print(f"=== {name}, Linux {kernel}", flush=True)
            started_s = time.monotonic()
            with tempfile.TemporaryDirectory(prefix="dra-guest.") as stage:
                status = run(boot, kernel, arguments, Path(stage))
            results.append((name, kernel, status, time.monotonic() - started_s))
    for name, kernel, status, took_s in results:
        outcome = f"FAILED (status {status})" if status else "passed"
        print(f"{name}, Linux {kernel}: {outcome} in {took_s:.0f} s")
    if not results:
        sys.exit("run.sh: none of those boots uses that kernel")
    sys.exit(max(abs(status) for _, _, status, _ in results))


if __name__ == "__main__":
    main()
