#!/bin/sh
# Sets up what it needs, and runs the quick tests or, with --all, every test. Other arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
mace=$(scripts/environment.sh mace)
if [ "${1:-}" != --all ]; then
  exec "$mace" -m pytest -q -n 2 --dist loadfile -m "not slow" "$@"
fi
shift
families=$(scripts/environment.sh families)
torchsim=$(scripts/torchsim-environment.sh)
scripts/environment.sh cuda >/dev/null
scripts/environment.sh lammps >/dev/null
oldest=$(scripts/environment.sh cuda 2.11.0)
oldest_torch=$("$oldest" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

# The environments run side by side, so that no core idles while the last long test of one of them runs.
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
pytest="-m pytest -q -p no:cacheprovider"
on_gpu="gpu and not interpreted"
scripts/simulated-gpu.sh mace $pytest -m "$on_gpu" "$@" >"$logs/1" 2>&1 &
first=$!
(
  status=0
  "$families" $pytest tests/families tests/conversion/test_e3nn.py -m "not gpu" "$@" || status=1
  scripts/simulated-gpu.sh families $pytest tests/families/test_gpu.py "$@" || status=1
  PYTHONPATH=$oldest_torch "$mace" $pytest tests/potentials/test_mace.py -k "stock_loader and mp0" "$@" || status=1
  "$torchsim" $pytest tests/torchsim "$@" || status=1
  exit $status
) >"$logs/2" 2>&1 &
second=$!
status=0
"$mace" $pytest -n 2 --dist loadfile -m "not ($on_gpu)" "$@" || status=1
for job in $first $second; do
  wait $job || status=1
done
cat "$logs"/*
exit $status
