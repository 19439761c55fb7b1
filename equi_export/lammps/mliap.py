"""A potential's package as a pair style through ML-IAP and Python. Each rank computes its whole ghost shell."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equi_export.lammps.masses import are_out_of_order
from equi_export.package import fields
from equi_export.package.archive import read_manifest
from equi_export.package.elements import SYMBOLS, atomic_number, symbols_of
from equi_export.package.extra_inputs import extra_inputs_of
from equi_export.package.inputs import check_values
from equi_export.package.loader import Package, call_from_host, load_potential
from equi_export.package.manifest import Manifest, is_local
from equi_export.structures.shell import Shell

_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "PMI_LOCAL_RANK",
    "SLURM_LOCALID",
)
_TALLIED_VIRIALS = 1 | 4 | 8  # of LAMMPS's vflag: all but the sum of r · f
_GUARD = "equi_export_ghost_shell"


def attach(
    lmp: Any, path: str | os.PathLike[str], elements: Sequence[int | str] | str, skin: float = 1.0, **inputs: float
) -> None:
    """Set the pair style, the neighbour skin and the ghost shell. Call it on every rank, once the box exists.

    Args:
        lmp: A `lammps.lammps`, or the `SELF` that an input script's `python` command passes.
        path: The package.
        elements: The element of each atom type, as a list or as one string such as "Sr Ti O".
        skin: LAMMPS's neighbour skin, in Å. The ghost shell is layers × cutoff + skin thick.
        inputs: The model's extra inputs, such as `total_charge=1`.
    """
    import lammps

    lmp = lmp if hasattr(lmp, "command") else lammps.lammps(ptr=lmp)
    _check_setup(lmp, skin)
    numbers = [atomic_number(one) for one in (elements.split() if isinstance(elements, str) else elements)]
    if len(numbers) != (types := lmp.extract_global("ntypes")):
        raise ValueError(f"elements has {len(numbers)} entries, but the box has {types} atom types")
    manifest, device = read_manifest(Path(path).expanduser()), None
    if manifest["device"] == "cuda" and torch.cuda.is_available():
        device = torch.device("cuda", _local_rank(lmp) % torch.cuda.device_count())
    package = load_potential(path, device)
    if not is_local(manifest):
        raise ValueError(f"{package.path} is not local: its atoms all affect each other, and a rank sees only some")
    if missing := [SYMBOLS[z] if 0 <= z < len(SYMBOLS) else str(z) for z in numbers if z not in manifest["elements"]]:
        known = " ".join(SYMBOLS[z] for z in manifest["elements"])
        raise ValueError(f"{package.path} lacks {', '.join(missing)}; it has {known}")
    extras = _extra_rows(manifest, inputs)
    if lmp.extract_setting("world_size") > 1:
        torch.set_num_threads(lmp.extract_setting("nthreads"))  # or every rank would take every core

    import lammps.mliap

    if "mliap_unified_couple" not in (*sys.builtin_module_names, *sys.modules):
        lammps.mliap.activate_mliappy(lmp)
    __import__("mliap_unified_couple").load_from_python(_PairStyle(lmp, package, numbers, skin, extras))
    reach = manifest["layers"] * manifest["cutoff"]
    lmp.commands_list(
        [
            # `zero` adds nothing, and gives LAMMPS the true cutoff for its bins and its computes.
            f"pair_style hybrid/overlay mliap unified EXISTS 0 zero {manifest['cutoff']}",
            "pair_coeff * * mliap " + " ".join(SYMBOLS[z] for z in numbers),
            "pair_coeff * * zero",
            f"neighbor {float(skin)} bin",
            f"comm_modify mode single cutoff {reach + skin + 1e-9}",
            *([f"uncompute {_GUARD}"] if lmp.has_id("compute", _GUARD) else []),
            # Never evaluated. It makes LAMMPS refuse any run whose shell is thinner than this plus the skin.
            f"compute {_GUARD} all rdf 1 cutoff {reach}",
        ]
    )


def _check_setup(lmp: Any, skin: float) -> None:
    if not (lmp.has_package("ML-IAP") and lmp.has_package("PYTHON")):
        raise RuntimeError("this LAMMPS lacks the ML-IAP or the PYTHON package; conda-forge's build has both")
    if (units := lmp.extract_global("units")) != "metal":
        raise ValueError(f"a package works in eV and Å, which is `units metal`, but LAMMPS has `units {units}`")
    if not lmp.extract_setting("box_exist"):
        raise ValueError("attach needs the simulation box: call it after read_data or create_box")
    if not 0 <= skin < np.inf:
        raise ValueError(f"skin must be a distance of 0 or more, got {skin}")


def _extra_rows(manifest: Manifest, inputs: Mapping[str, float]) -> list[torch.Tensor]:
    """Return each extra input's one row, which all atoms get."""
    extras, rows = extra_inputs_of(manifest), []
    if unknown := inputs.keys() - {one.name for one in extras}:
        raise TypeError(f"the package has no input {', '.join(unknown)}")
    for one in extras:
        if (value := inputs.get(one.name, one.default)) is None:
            raise TypeError(f"the package needs a value for {one.name}")
        rows.append(torch.tensor(value, dtype=getattr(torch, manifest["dtype"])).expand(one.row_shape))
        one.check(rows[-1])
    return rows


def _local_rank(lmp: Any) -> int:
    return int(next(filter(None, map(os.environ.get, _LOCAL_RANKS)), lmp.extract_setting("world_rank")))


class _PairStyle:
    """What `pair_style mliap unified` calls."""

    ndescriptors = nparams = 1
    # ML-IAP reserves atoms × pairs integers for its neighbour list, so it is given next to no pairs.
    rcutfac = 1e-3

    def __init__(
        self, lmp: Any, package: Package, numbers: Sequence[int], skin: float, extras: Sequence[torch.Tensor]
    ) -> None:
        self.extras, self.number_of_type = extras, numbers
        self.lmp, self.package, self.numbers = lmp, package, np.unique(numbers)
        self.element_types = [SYMBOLS[z] for z in self.numbers]
        self.positions_at_rebuild = np.zeros((0, 3))
        self.shell = Shell(package.manifest["cutoff"], package.manifest["layers"], skin)

    def compute_descriptors(self, data: Any) -> None:
        """All the work is in `compute_forces`."""

    compute_gradients = compute_descriptors

    def compute_forces(self, data: Any) -> None:
        if data.vflag & _TALLIED_VIRIALS:
            raise ValueError(
                "equi_export's pair style has no per-atom stress, and no pressure under `pair_modify nofdotr`"
            )
        try:
            self._compute(data)
        except Exception:
            if self.lmp.extract_setting("world_size") == 1:
                raise
            # LAMMPS would wait for ever for the other ranks to fail too.
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)

    def _check_script(self, positions: np.ndarray) -> None:
        """Refuse what would give wrong numbers. `positions` are those of the owned atoms."""
        # To try a deletion, these fixes leave the atom in place and take it out of the group `all`.
        if not (self.lmp.numpy.extract_atom("mask")[: len(positions)] & 1).all():
            raise ValueError("attach cannot serve fix gcmc or fix charge/regulation. Use the plugin's pair style")
        if self.lmp.extract_setting("neigh_ago") == 0:
            self.positions_at_rebuild = positions.copy()
            masses = self.lmp.numpy.extract_atom("mass")
            if masses is not None and are_out_of_order(self.number_of_type, masses[1:]):
                raise ValueError(
                    f"attach was given the elements {symbols_of(self.number_of_type)} in another order than the "
                    f"masses {masses[1:]}"
                )
        elif np.linalg.norm(positions - self.positions_at_rebuild, axis=1).max() > self.shell.skin / 2 + 1e-3:
            raise ValueError(
                "an atom has moved by more than half of attach's skin, and LAMMPS has not picked new ghost atoms. "
                "Use `neigh_modify every 1 delay 0 once no`, and set the skin in attach alone"
            )

    def _compute(self, data: Any) -> None:
        data.energy, owned = 0.0, self.lmp.extract_setting("nlocal")
        if not owned:
            return
        # Without atom IDs, which are then all 0, periodic images cannot be told from other atoms.
        positions, tags = (self.lmp.numpy.extract_atom(name)[: data.ntotal] for name in ("x", "id"))
        self._check_script(positions[:owned])
        atoms, edge_index, ends, vectors = self.shell.graph(
            positions, tags if tags.all() else np.arange(len(tags)), owned
        )
        dtype = self.package.manifest["dtype"]
        inputs = fields.inputs_from(
            *(row.expand(len(atoms), *row.shape).contiguous() for row in self.extras),
            atomic_numbers=torch.from_numpy(self.numbers[data.elems[atoms]]),
            edge_index=torch.from_numpy(edge_index),
            edge_vectors=torch.from_numpy(vectors.astype(dtype)),
            owned=torch.from_numpy(atoms < owned),
        )
        check_values(self.package.manifest, inputs)
        outputs = call_from_host(self.package, inputs, ("energies", "edge_gradients"))
        energies, gradients = (y.double().numpy() for y in outputs)
        data.energy = float(energies.sum())
        data.eatoms = energies[data.iatoms[:owned]]
        # Each force goes to the very image that the edge ends on, so that LAMMPS's sum of r · f is the virial.
        centres = atoms[edge_index[0]]
        for axis, pull in enumerate(gradients.T):
            data.f[:, axis] += np.bincount(centres, pull, data.ntotal) - np.bincount(ends, pull, data.ntotal)
