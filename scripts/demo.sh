#!/bin/sh
# Sets everything up, exports a MACE and runs it. Arguments go to examples/export_mace.py.
set -eu
cd "$(dirname "$0")/.."
python=$(scripts/environment.sh mace)
exec "$python" -m examples.export_mace "$@"
