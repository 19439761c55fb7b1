#!/bin/sh
# Runs Python on the simulated GPU: simulated-gpu.sh mace|families|torchsim [PYTHON'S ARGUMENTS]
# $CUDA_TORCH names another release of torch than 2.14.1, for the first two.
set -eu
cd "$(dirname "$0")/.."
if [ "$1" = torchsim ]; then
  # It needs Python 3.12, and the offline machine's environment has a CUDA build of torch for that.
  python=$(scripts/torchsim-environment.sh)
  cuda=$(scripts/offline-environment.sh)
  export CPATH="${cuda%/bin/python}/headers/nvidia/cu13/include"
else
  python=$(scripts/environment.sh "$1")
  cuda=$(scripts/environment.sh cuda ${CUDA_TORCH:+"$CUDA_TORCH"})
fi
shift
packages=$("$cuda" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
export EQUI_EXPORT_SIMULATED_GPU="${cuda%/bin/python}/simulated"
export PYTHONPATH="$PWD/tests/simulated_gpu/startup:$PWD:$packages"
unset TRITON_INTERPRET
exec "$python" "$@"
