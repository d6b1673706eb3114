#!/bin/sh
# Sets up .venv and runs the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
deploy/venv.sh test
PATH=$PWD/.venv/bin:$PATH exec .venv/bin/python -m pytest -n 2 "$@"
