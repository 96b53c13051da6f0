#!/bin/sh
# Build dist/dra_VERSION_ARCH.deb for the Debian release that this runs on. The package carries
# every Python library, so installing it needs no network.
# Usage: build.sh [OUTPUT_FOLDER]. PYTHON names an interpreter that has pip.
set -eu
umask 022
source=$(cd "$(dirname "$0")/../.." && pwd)
output=${1:-$source/dist}
[ -n "${PYTHON:-}" ] || PYTHON=$source/.venv/bin/python
[ -x "$PYTHON" ] || PYTHON=python3
command -v dpkg-deb >/dev/null || { echo "build.sh: run this on Debian or Ubuntu" >&2; exit 1; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root venv=$work/root/usr/lib/dra
minor=$(/usr/bin/python3 -c 'import sys; print(sys.version_info.minor)')
libraries=$venv/lib/python3.$minor/site-packages

mkdir -p "$venv/bin" "$root/DEBIAN" "$output"
printf 'home = /usr/bin\ninclude-system-site-packages = false\n' >"$venv/pyvenv.cfg"
ln -s "/usr/bin/python3.$minor" "$venv/bin/python"
"$PYTHON" -m pip --python "$venv/bin/python" --disable-pip-version-check \
    install --quiet --no-compile --no-warn-script-location "$source"

# systemd-python has no wheel; Debian's build saves needing a compiler.
(cd "$work" && apt-get -qq -o APT::Sandbox::User=root download python3-systemd) ||
    { echo "build.sh: cannot download python3-systemd; run apt-get update" >&2; exit 1; }
dpkg-deb -x "$work"/python3-systemd_*.deb "$work/systemd"
cp -r "$work/systemd/usr/lib/python3/dist-packages/systemd" "$libraries"
cp "$work/systemd/usr/share/doc/python3-systemd/copyright" "$libraries/systemd"

# dra uses none of these.
find "$venv/bin" -type f -delete
find "$libraries" -type d \( -name tests -o -name test -o -name sample_data -o -name include \) \
    -prune -exec rm -r {} +
find "$libraries" \( -name '*.pyi' -o -name '*.c' -o -name '*.a' -o -name direct_url.json \) -delete
rm -rf "$venv/share" "$libraries"/numpy/f2py
"$venv/bin/python" -I -m compileall -q --invalidation-mode unchecked-hash \
    -s "$root" -p / "$libraries"

# -I: no PYTHONPATH or user library reaches a root daemon. -B: nothing is left after removal.
mkdir "$root/usr/bin"
printf '#!/usr/lib/dra/bin/python -IB\nfrom dra_daemon.cli import main\n\nmain()\n' >"$root/usr/bin/dra"
chmod 755 "$root/usr/bin/dra"
"$source/deploy/stage.sh" "$venv/bin/python" "$root" /usr/share /usr/lib/systemd/system
"$venv/bin/python" -IB "$source/deploy/man/generate.py" "$root/usr/share/man"
gzip -9n "$root"/usr/share/man/man*/*
install -D -m 644 -t "$root/usr/share/doc/dra" "$source/README.md" "$source/deploy/debian/copyright"
install -D -m 644 -t "$root/usr/share/doc/dra/docs" "$source"/docs/*.md

version=$("$venv/bin/python" -IB -c 'import dra_daemon; print(dra_daemon.__version__)')
sed -e "s/@VERSION@/$version/" -e "s/@ARCHITECTURE@/$(dpkg --print-architecture)/" \
    -e "s/@MINOR@/$minor/" -e "s/@SIZE@/$(du -sk "$root" | cut -f1)/" \
    "$source/deploy/debian/control" >"$root/DEBIAN/control"
for script in preinst postinst prerm postrm; do
    install -m 755 "$source/deploy/debian/$script" "$root/DEBIAN"
done
(cd "$root" && find usr -type f -exec md5sum {} + >DEBIAN/md5sums)
rm -f "$output"/dra_*.deb
dpkg-deb --root-owner-group -Zzstd -z3 --build "$root" "$output"
