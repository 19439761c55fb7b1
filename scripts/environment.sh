#!/bin/sh
# Makes or updates one of the project's virtual environments, and prints its Python.
# mace-torch pins e3nn 0.4.4, and SevenNet and NequIP need a later one, so they cannot share.
set -eu
cd "$(dirname "$0")/.."
case "$1" in
  mace) folder=.venv; set -- torch==2.13.0 'triton~=3.7.0; sys_platform == "linux"' -e '.[mace,polar,magnetic,d3,test,test-simulators,lint,docs]' ;;
  families) folder=.venv-e3nn06; set -- torch==2.13.0 -e '.[sevennet,allegro,d3,test]' ;;
  # Only a CUDA build of torch and the headers that its wheels lack. simulated-gpu.sh lays it over either of the above.
  cuda) folder=.venv-cuda-${2:-2.14.1}; set -- "torch==${2:-2.14.1}" 'nvidia-cuda-crt~=13.0.0' 'nvidia-cuda-cccl~=13.0.0' ;;
  lammps) folder=.venv-lammps-pypi; set -- 'lammps[mpi]==2025.7.22.4.0' ;;
  2.1[1-5]) folder=.venv-torch-$1; set -- "torch==$1.*" -e '.[mace,test]' ;;
  # MACE cannot be imported from torch 2.16 on.
  2.*) folder=.venv-torch-$1; set -- "torch==$1.*" -e '.[test]' ;;
  newest) folder=.venv-torch-newest; set -- --upgrade torch -e '.[test]' ;;
  *) echo "usage: $0 mace|families|cuda [TORCH_VERSION]|lammps|newest|TORCH_VERSION" >&2; exit 2 ;;
esac
[ -x "$folder/bin/python" ] || "${PYTHON:-python3}" -m venv "$folder"
wanted="$* $(cksum <pyproject.toml)"
if [ "$folder" = .venv-torch-newest ] || [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ]; then
  echo "setting up $folder" >&2
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2
  echo "$wanted" >"$folder/installed"
fi
echo "$PWD/$folder/bin/python"
