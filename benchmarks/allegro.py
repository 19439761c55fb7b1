"""An Allegro on the CPU in float32, beside its eager self: python -m benchmarks.allegro"""

from __future__ import annotations

import functools

import torch

import equi_export
from benchmarks import report
from benchmarks.contest import Contender, contest, relative_error
from benchmarks.stepping import ase_step
from benchmarks.timing import machine_name
from equi_export.ase import Calculator
from tests.workloads import allegro_model, nequip_calculator, perovskite_of

CPU = torch.device("cpu")


def main() -> None:
    model, atoms = allegro_model(["O", "Ti", "Sr"]), perovskite_of(320)
    expected = nequip_calculator(model).get_forces(atoms)

    def contender(tabulate: bool | None) -> Contender:
        source = (
            nequip_calculator(model) if tabulate is None else Calculator(equi_export.export(model, tabulate=tabulate))
        )
        step = ase_step(atoms, source)
        return Contender(step, lambda: relative_error([step(still=True)], [expected]))

    kinds = {"e3nn": None, "equi_export": False, "equi_export tabulated": True}
    case = {"part": "models", "case": "Allegro, SrTiO3", "atoms": len(atoms)}
    rows = contest(case, {name: functools.partial(contender, kind) for name, kind in kinds.items()}, CPU, 5)
    print(machine_name(CPU), report.HEADER, report.table_lines(rows), sep="\n")


if __name__ == "__main__":
    main()
