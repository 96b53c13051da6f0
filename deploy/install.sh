#!/bin/sh
# Install or upgrade dra from this source tree: sudo deploy/install.sh [--remove | --purge]
# Without a network, set PIP_NO_INDEX=1, and PIP_FIND_LINKS to a folder of wheels.
set -eu
umask 022
deploy=$(dirname "$(readlink -f "$0")")
venv=/opt/dra share=/usr/local/share units=/etc/systemd/system
PATH=/usr/local/bin:$PATH

warn() { echo "install.sh: $1" >&2; }
fail() { warn "$1"; exit "${2:-1}"; }

find_python() {
    # RHEL 8 and 9, Amazon Linux 2023 and Ubuntu 22.04 keep newer Pythons beside an older default.
    for python in ${PYTHON:+"$PYTHON"} python3 python3.14 python3.13 python3.12 python3.11; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && return
        [ -z "${PYTHON:-}" ] || fail "PYTHON=$PYTHON is not Python 3.11 or newer"
    done
    fail "dra needs Python 3.11 or newer. Install the package python3.11, or set PYTHON=/path/to/it"
}

install_build_tools() {
    # systemd-python has no wheel, so pip compiles it, against the headers of this very Python.
    package=$("$python" -c 'import sys; print("python3.%d" % sys.version_info[1])')
    [ "$python" != python3 ] || package=python3
    if command -v apt-get >/dev/null; then
        apt-get -qq update && apt-get -qq install -y --no-install-recommends \
            gcc libc6-dev libsystemd-dev pkg-config "$package-dev" "$package-venv"
    elif command -v dnf >/dev/null; then
        dnf -q install -y gcc pkgconf-pkg-config "$package-devel" systemd-devel
    fi
}

install_dra() {
    find_python
    [ -n "${PIP_NO_INDEX:-}" ] || install_build_tools || warn "carrying on without the build tools"
    [ -x $venv/bin/pip ] || "$python" -m venv $venv
    if ! $venv/bin/pip install --quiet "$(dirname "$deploy")[systemd]"; then
        $venv/bin/pip install --quiet "$(dirname "$deploy")" || fail "pip could not install dra"
        warn "systemd-python did not build, so the journal gets JSON lines instead of fields"
    fi
    mkdir -p /usr/local/bin
    ln -sf $venv/bin/dra /usr/local/bin/dra
    # On RHEL and its relatives, sudo does not search /usr/local/bin.
    if command -v dnf >/dev/null && [ ! -e /usr/bin/dra ]; then ln -sf $venv/bin/dra /usr/bin/dra; fi
    "$deploy/stage.sh" $venv/bin/python "" $share $units
    $venv/bin/python -IB "$deploy/man/generate.py" $share/man ||
        warn "carrying on without the manual pages"
    DRA_PYTHON=$venv/bin/python "$deploy/debian/postinst" configure
    if [ -e /etc/dra/dra.yaml ]; then
        echo "Installed. /etc/dra/dra.yaml is unchanged."
    else
        echo "Installed. Next: dra init && dra check && systemctl enable --now dra"
    fi
}

remove_dra() {
    [ ! -e /usr/local/bin/dra ] || "$deploy/debian/prerm" remove
    [ "$(readlink /usr/bin/dra)" != $venv/bin/dra ] || rm /usr/bin/dra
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
