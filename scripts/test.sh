#!/bin/sh
# Sets up both test environments and runs every test. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
mace=$(scripts/environment.sh mace)
families=$(scripts/environment.sh families)
# Side by side, so that no core idles while the last long test of either runs.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
"$families" -m pytest -q -p no:cacheprovider tests/families tests/test_e3nn.py "$@" >"$log" 2>&1 &
status=0
"$mace" -m pytest -q -n 2 --dist loadfile "$@" || status=1
wait $! || status=1
cat "$log"
exit $status
