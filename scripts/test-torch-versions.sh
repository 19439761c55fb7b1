#!/bin/sh
# Runs the export tests, and those of the Triton kernels, on each torch: by default 2.11, 2.13 and the newest.
set -eu
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- 2.11 2.13 newest
status=0
for version; do
  [ "$version" != 2.13 ] || version=mace
  python=$(scripts/environment.sh "$version")
  "$python" -c 'import torch; print("torch", torch.__version__)'
  "$python" -m pytest -q -n 2 --dist loadfile tests/mace/test_packages.py tests/test_export_modules.py \
    tests/test_hazards.py tests/test_stock_export.py tests/test_frozen.py tests/test_triton.py \
    tests/mace/test_files.py tests/mace/test_deployment.py || status=1
done
exit $status
