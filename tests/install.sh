#!/bin/bash
# A wheel, and an install from git, must each work with no checkout in sight.
set -euo pipefail
project=$(dirname "$(dirname "$(readlink -f "$0")")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python3 -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir . "$project"
for source in dra-*.whl "git+file://$project"; do
    venv/bin/pip install --quiet --no-compile "$source"
    venv/bin/dra simulate demo | grep 'fixed split'
    venv/bin/dra simulate paper "$@" | grep static
    venv/bin/pip uninstall --quiet --yes dra
done
