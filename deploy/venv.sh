#!/bin/sh
# Installs this checkout into .venv, with the extras named as arguments. Quick when there is nothing to do.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv

fail() {
    echo "$1" >&2
    exit 1
}

find_python() {
    for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then return; fi
    done
    fail "cannstream needs Python 3.11 or later. Install it, or set PYTHON to its path."
}

if ! "$venv/bin/python" -c 'import pip' 2>/dev/null; then
    find_python
    "$python" -m venv --clear "$venv" >&2 ||
        fail "$python cannot make a virtual environment. On Debian or Ubuntu: apt-get install python3-venv"
fi

# A mark for each extra says which dependencies, and which place of the checkout, it was installed for.
wanted=$({ echo "$root"; cat "$root/pyproject.toml"; } | cksum)
stale=
for extra in base "$@"; do
    [ "$(cat "$venv/installed-$extra" 2>/dev/null)" = "$wanted" ] || stale=yes
done
[ -n "$stale" ] || exit 0

echo "Installing cannstream into $venv" >&2
extras=$(IFS=,; echo "$*")
(cd "$root" && "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable ".${extras:+[$extras]}" >&2)
for extra in base "$@"; do
    echo "$wanted" >"$venv/installed-$extra"
done
