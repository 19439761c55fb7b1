#!/bin/sh
# Installs the last commit outside the checkout, from a wheel and from a git URL. Each exports a MACE and runs it.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
"${PYTHON:-python3}" -m venv venv
. venv/bin/activate
git clone --quiet "$checkout" clone
pip wheel --quiet --no-deps ./clone
cp clone/tests/workloads.py .
rm -rf clone
for source in "$(ls ./*.whl)[mace]" "equi-export[mace] @ git+file://localhost$checkout"; do
  pip install --quiet torch==2.13.0 "$source"
  python -c 'import torch, workloads as w
torch.save(w.mace_model(hidden="8x0e", elements=(8, 22, 38)), "mace.model")
w.perovskite(2).write("POSCAR")'
  equi-export compile mace.model -o mace.pt2
  equi-export run mace.pt2 POSCAR -o out.extxyz
  grep -o ' energy=[^ ]*' out.extxyz
  rm mace.pt2 out.extxyz
  pip uninstall --quiet --yes equi-export
done
