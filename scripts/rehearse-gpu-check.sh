#!/bin/sh
# Builds the bundle, and rehearses the GPU check with it on the simulated GPU, with only the offline machine's packages.
# Arguments go to benchmarks.gpu_check.
set -eu
cd "$(dirname "$0")/.."
python=$(scripts/offline-environment.sh)
"${PYTHON:-python3}" -m benchmarks.gpu_bundle

folder=${python%/bin/python}
export EQUI_EXPORT_SIMULATED_GPU="$folder/simulated"
export PYTHONPATH="$PWD/tests/simulated_gpu/startup:$PWD" PYTHONNOUSERSITE=1
unset TRITON_INTERPRET PYTHONDONTWRITEBYTECODE
# The simulated GPU is compiled at its first start, with headers that the check itself must find in the bundle.
CPATH="$folder/headers/nvidia/cu13/include" "$python" -c ''
"$python" -m benchmarks.gpu_check --rehearse "$@"
