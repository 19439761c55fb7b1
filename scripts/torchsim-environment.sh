#!/bin/sh
# Makes the environment of the torch-sim tests, and prints its Python.
# torch-sim needs Python 3.12. conda-forge has that, and a CPU build of torch for it that is far smaller than PyPI's.
set -eu
cd "$(dirname "$0")/.."
folder=$PWD/.venv-torchsim
wanted="$PWD $(cat pyproject.toml scripts/torchsim-environment.sh | cksum)"
if [ "$(cat "$folder/made-from" 2>/dev/null)" != "$wanted" ]; then
  echo "setting up .venv-torchsim" >&2
  [ -x "$folder/bin/python" ] || micromamba create -qy -p "$folder" --override-channels -c conda-forge --no-pyc \
    python=3.12 pip 'pytorch=2.13.0=cpu_generic*' >&2
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile -e '.[torchsim,sevennet,d3,test]' >&2
  echo "$wanted" >"$folder/made-from"
fi
echo "$folder/bin/python"
