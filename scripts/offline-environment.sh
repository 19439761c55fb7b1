#!/bin/sh
# Makes an environment like that of the offline machine in docs/gpu-check.md, and prints its Python.
# It has not even pip, so nothing can be added to it: a change of this script makes it anew.
set -eu
cd "$(dirname "$0")/.."
folder=$PWD/.venv-offline
wanted=$(cksum <scripts/offline-environment.sh)
if [ "$(cat "$folder/made-from" 2>/dev/null)" != "$wanted" ]; then
  echo "setting up .venv-offline" >&2
  rm -rf "$folder"
  micromamba create -qy -p "$folder" --override-channels -c conda-forge python=3.12 pip >&2
  pip() { "$folder/bin/python" -m pip --quiet "$@" >&2; }
  pip install --no-compile torch==2.11.0 numpy scipy 'e3nn==0.6.*' pytest hypothesis
  # The simulated GPU is compiled with these. They lie aside, where neither Python nor the compiler looks.
  pip install --target "$folder/headers" 'nvidia-cuda-crt~=13.0.0' 'nvidia-cuda-cccl~=13.0.0'
  pip uninstall --yes pip wheel
  echo "$wanted" >"$folder/made-from"
fi
echo "$folder/bin/python"
