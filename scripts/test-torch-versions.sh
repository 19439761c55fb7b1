#!/bin/sh
# Runs the export tests on each torch: by default 2.11, 2.13 and the newest.
set -eu
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- 2.11 2.13 newest
selection='test_export_modules or test_hazards or users_own_potential or (stock_loader and mp0)'
status=0
for version; do
  [ "$version" != 2.13 ] || version=mace
  python=$(scripts/environment.sh "$version")
  "$python" -c 'import torch; print("torch", torch.__version__)'
  # MACE's are left out where torch can no longer import it.
  "$python" -m pytest -q -n 2 --dist loadfile tests --ignore tests/conversion/test_e3nn.py -k "$selection" || status=1
done
exit $status
