"""Runs input scripts in PyPI's LAMMPS as a library: library.py PREFIX SCRIPT... -- [LAMMPS'S OPTIONS]

An error then ends one script and not the process, and the simulated GPU, which needs Python, can be present.
Each process writes its errors, or "" for a script that ran, and the GPUs that it used to outcome.RANK.json.
"""

import ctypes
import json
import os
import sys
from pathlib import Path

prefix, *words = sys.argv[1:]
scripts, options = words[: words.index("--")], words[words.index("--") + 1 :]
ctypes.CDLL(f"{prefix}/lib/libmpi.so.12", ctypes.RTLD_GLOBAL)
sys.path += map(str, Path(prefix).glob("lib/python*/site-packages"))
lmp = __import__("lammps").lammps(cmdargs=options)

errors = []
for script in scripts:
    try:
        lmp.commands_string(Path(script).read_text())
        errors.append("")
    except Exception as error:
        errors.append(str(error))
simulated = sys.modules.get("tests.simulated_gpu.runtime")
outcome = {"errors": errors, "gpus": simulated and simulated.gpus_used()}
Path(f"outcome.{os.environ['PMI_RANK']}.json").write_text(json.dumps(outcome))
lmp.finalize()
