"""Runs under LAMMPS's own Python: lammps_driver.py PACKAGE JOBS.json. Each job's outcome is put back in that file."""

import json
import sys
from pathlib import Path

import lammps
from mpi4py import MPI

from equi_export.lammps import attach

package, jobs = sys.argv[1], Path(sys.argv[2])


def run(data, before=(), after=(), elements="O Ti Sr", steps=0, **inputs):
    lmp = lammps.lammps(cmdargs=["-screen", "none", "-log", "none"])
    lmp.commands_list(["units metal", "atom_modify map yes", *before, f"read_data {data}"])
    attach(lmp, package, elements.split(), **inputs)
    lmp.commands_list(["compute energies all pe/atom", "compute sum all reduce sum c_energies", *after])
    pressures = ["pxx", "pyy", "pzz", "pyz", "pxz", "pxy"]
    lmp.commands_list([f"thermo_style custom pe etotal c_sum {' '.join(pressures)}", "run 0"])
    found = {
        "energy": lmp.get_thermo("pe"),
        "energies": list(lmp.gather("c_energies", 1, 1)),
        "forces": list(lmp.gather_atoms("f", 1, 3)),
        "pressure": [lmp.get_thermo(name) for name in pressures],
        "owned": MPI.COMM_WORLD.allgather(lmp.extract_setting("nlocal")),
        "history": [(lmp.get_thermo("pe"), lmp.get_thermo("etotal"))],
    }
    for _ in range(steps // 10):
        lmp.command("run 10")
        found["history"].append((lmp.get_thermo("pe"), lmp.get_thermo("etotal")))
    return found


outcomes = []
for job in json.loads(jobs.read_text()):
    try:
        outcomes.append(run(**job))
    except Exception as error:
        outcomes.append(str(error))
MPI.COMM_WORLD.barrier()
if MPI.COMM_WORLD.rank == 0:
    jobs.write_text(json.dumps(outcomes))
