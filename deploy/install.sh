#!/bin/sh
# Install or upgrade dra from this source tree: sudo deploy/install.sh
# Without a network, set PIP_NO_INDEX=1, and PIP_FIND_LINKS to a folder of wheels.
set -eu
umask 022
source=$(dirname "$(dirname "$(readlink -f "$0")")")
prefix=/opt/dra
python=${PYTHON:-python3}

fail() { echo "install.sh: $1" >&2; exit "${2:-1}"; }

[ "$(id -u)" = 0 ] || fail "it installs a service, so run it with sudo" 77
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "dra needs Python 3.11 or newer; install it and set PYTHON=/path/to/python3.11"

# systemd-python has no wheel, so pip compiles it.
if [ -z "${PIP_NO_INDEX:-}" ]; then
    if command -v apt-get >/dev/null; then
        apt-get -qq update
        apt-get -qq install -y --no-install-recommends gcc libsystemd-dev pkg-config python3-dev python3-venv
    elif command -v dnf >/dev/null; then
        dnf -q install -y gcc pkgconf-pkg-config python3-devel systemd-devel
    fi
fi

[ -x $prefix/bin/pip ] || "$python" -m venv $prefix
$prefix/bin/pip install --quiet "${source}[systemd]" ||
    fail "pip failed; it needs a C compiler, pkg-config, and the headers of Python and libsystemd"
mkdir -p /usr/local/bin /etc/dra/conf.d
ln -sf $prefix/bin/dra /usr/local/bin/dra
install -m 644 "$source"/deploy/dra*.service /etc/systemd/system/
if [ ! -e /etc/dra/dra.yaml ] && [ -e "$source/etc/dra.yaml" ]; then
    install -m 644 "$source/etc/dra.yaml" /etc/dra/dra.yaml
fi
[ ! -d /run/systemd/system ] || systemctl daemon-reload
echo "Installed. Name your pools in /etc/dra/dra.yaml, then: dra check && systemctl enable --now dra"
