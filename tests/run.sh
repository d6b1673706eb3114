#!/bin/sh
# Sets up .venv and runs the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
deploy/venv.sh test
# The tests start the program hundreds of times, and without bytecode each start compiles it again.
unset PYTHONDONTWRITEBYTECODE
.venv/bin/python -m compileall -q daemon
# Many tests mostly wait, so there are more workers than a small machine has cores. A worker takes a whole file, whose
# fixtures are then made once, in the order that conftest.py gives.
PATH=$PWD/.venv/bin:$PATH exec .venv/bin/python -m pytest -n 4 --dist loadfile --no-loadscope-reorder "$@"
