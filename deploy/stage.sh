#!/bin/sh
# Lay out what goes with the program: units, sample policy, schema and completions.
# Usage: stage.sh PYTHON ROOT SHARE_FOLDER UNIT_FOLDER, where PYTHON has dra installed.
set -eu
deploy=$(dirname "$0") python=$1 root=$2 share=$3 units=$4

install -D -m 644 -t "$root$units" "$deploy"/dra*.service
install -D -m 644 -t "$root$share/dra" "$deploy/dra.schema.json" "$deploy/../etc/dra.yaml"
sed -i "s,/usr/share/dra,$share/dra," "$root$share/dra/dra.yaml"
# No policy goes into /etc/dra: `dra init` writes it there, and never overwrites.
mkdir -p "$root/etc/dra/conf.d"
"$python" -IB "$deploy/completion/generate.py" "$root$share"
