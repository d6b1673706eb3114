#!/bin/sh
# Sets up .venv and runs the demo. Arguments go to `cannstream demo`.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/deploy/venv.sh"
exec "$root/.venv/bin/cannstream" demo "$@"
