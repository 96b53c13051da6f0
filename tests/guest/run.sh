#!/bin/bash
# Run tests in a throw-away QEMU guest. `run.sh --help` lists the options; README.md has the rest.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")

if [ "$(id -u)" != 0 ]; then
    echo "run.sh: building the guest's image needs root. Run it with sudo." >&2
    exit 77
fi
missing=()
for package in qemu-system-x86 mmdebstrap e2fsprogs gcc git pkg-config libsystemd-dev \
    python3-dev python3-venv; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' $package 2>/dev/null)" = installed ] ||
        missing+=("$package")
done
if [ ${#missing[@]} != 0 ]; then
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "${missing[@]}"
fi
# Wheels and bytecode made here run in the guest, so both use Debian 12's Python.
if [ ! -x /usr/bin/python3.11 ]; then
    echo "run.sh: /usr/bin/python3.11 is missing. Run it on Debian 12, or in a container of it." >&2
    exit 1
fi
exec /usr/bin/python3.11 -B "$here/rig.py" "$@"
