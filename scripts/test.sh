#!/bin/sh
# Sets up both test environments and runs every test. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
mace=$(scripts/environment.sh mace)
families=$(scripts/environment.sh families)
status=0
"$mace" -m pytest -q -n 2 --dist loadfile "$@" || status=1
"$families" -m pytest -q -n 2 --dist loadgroup tests/families tests/test_e3nn.py "$@" || status=1
exit $status
