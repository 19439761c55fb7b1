#!/bin/sh
# Runs the export tests on each torch: by default 2.11, 2.13 and the newest.
set -eu
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- 2.11 2.13 newest
selection='test_export_modules or test_hazards or test_reuse or (stock_loader and mp0)'
status=0
for version; do
  [ "$version" != 2.13 ] || version=mace
  python=$(scripts/environment.sh "$version")
  "$python" -c 'import torch; print("torch", torch.__version__)'
  files="tests/compiler/test_export_modules.py tests/compiler/test_hazards.py tests/compiler/test_reuse.py"
  # MACE is installed only beside a torch that can import it.
  if "$python" -m pip show --quiet mace-torch 2>/dev/null; then files="$files tests/potentials/test_mace.py"; fi
  "$python" -m pytest -q -n 2 --dist loadfile $files -k "$selection" || status=1
done
exit $status
