#!/bin/sh
# Install or upgrade dra from this source tree: sudo deploy/install.sh [--remove | --purge]
# Without a network, set PIP_NO_INDEX=1, and PIP_FIND_LINKS to a folder of wheels.
set -eu
umask 022
deploy=$(dirname "$(readlink -f "$0")")
venv=/opt/dra share=/usr/local/share units=/etc/systemd/system
python=${PYTHON:-python3}
PATH=/usr/local/bin:$PATH

fail() { echo "install.sh: $1" >&2; exit "${2:-1}"; }

install_build_tools() {
    # systemd-python has no wheel, so pip compiles it.
    if command -v apt-get >/dev/null; then
        apt-get -qq update
        apt-get -qq install -y --no-install-recommends \
            gcc libc6-dev libsystemd-dev pkg-config python3-dev python3-venv
    elif command -v dnf >/dev/null; then
        dnf -q install -y gcc pkgconf-pkg-config python3-devel systemd-devel
    fi
}

install_dra() {
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "dra needs Python 3.11 or newer; install it and set PYTHON=/path/to/python3.11"
    [ -n "${PIP_NO_INDEX:-}" ] || install_build_tools
    [ -x $venv/bin/pip ] || "$python" -m venv $venv
    $venv/bin/pip install --quiet "$(dirname "$deploy")[systemd]" ||
        fail "pip failed; it needs a C compiler, pkg-config, and the headers of Python and libsystemd"
    mkdir -p /usr/local/bin
    ln -sf $venv/bin/dra /usr/local/bin/dra
    "$deploy/stage.sh" $venv/bin/python "" $share $units
    $venv/bin/python -IB "$deploy/man/generate.py" $share/man ||
        echo "install.sh: carrying on without the manual pages" >&2
    DRA_PYTHON=$venv/bin/python "$deploy/debian/postinst" configure
    if [ -e /etc/dra/dra.yaml ]; then
        echo "Installed. /etc/dra/dra.yaml is unchanged."
    else
        echo "Installed. Next: dra init && dra check && systemctl enable --now dra"
    fi
}

remove_dra() {
    [ ! -e /usr/local/bin/dra ] || "$deploy/debian/prerm" remove
    rm -rf $venv $share/dra
    rm -f /usr/local/bin/dra $units/dra.service $units/dra-release.service \
        $share/man/man5/dra.yaml.5 $share/man/man8/dra.8 $share/bash-completion/completions/dra \
        $share/fish/vendor_completions.d/dra.fish $share/zsh/site-functions/_dra
    "$deploy/debian/postrm" "$1"
}

case $* in
    "" | --remove | --purge) ;;
    *) fail "usage: install.sh [--remove | --purge]" 2 ;;
esac
[ "$(id -u)" = 0 ] || fail "it installs a service, so run it with sudo" 77
[ ! -e /usr/lib/dra ] || fail "the dra package is installed; use apt-get to upgrade or remove it"
if [ $# = 0 ]; then install_dra; else remove_dra "${1#--}"; fi
