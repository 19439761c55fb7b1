"""The MACEs that have a `forward` of their own, with seeded weights that give results of order 1."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from ase import Atoms

from equi_export.potentials.global_state import default_dtype
from tests.workloads import mace_calculator, perovskite

ELEMENTS = (1, 6, 8, 22, 38)
# Each kind's class, and the `model_type` of MACE's calculator for it.
KINDS = {
    "dipole": ("AtomicDipolesMACE", "DipoleMACE"),
    "dielectric": ("AtomicDielectricMACE", "DipolePolarizabilityMACE"),
    "energy and dipole": ("EnergyDipolesMACE", "EnergyDipoleMACE"),
    "polar": ("PolarMACE", "PolarMACE"),
    "magnetic": ("MagneticScaleShiftMACE", "MACE"),
    "time-reversed": ("MagneticScaleShiftMACE", "MACE"),
    "self-consistent": ("MagneticScaleShiftMACE", "MACE"),
}
_POLAR = {
    "interaction_cls_first": "RealAgnosticResidualNonLinearInteractionBlock",
    "interaction_cls": "RealAgnosticResidualNonLinearInteractionBlock",
    "kspace_cutoff_factor": 1.0,
    "atomic_multipoles_max_l": 1,
    "atomic_multipoles_smearing_width": 1.5,
    "field_feature_max_l": 1,
    "field_feature_widths": [1.5, 3.0],
    "num_recursion_steps": 2,
    "include_electrostatic_self_interaction": True,
    "add_local_electron_energy": True,
}
_MAGNETIC = {
    "interaction_cls_first": "MagneticRealAgnosticSpinOrbitCoupledDensityInteractionBlock",
    "interaction_cls": "MagneticRealAgnosticResidueSpinOrbitCoupledDensityInteractionBlock",
    "m_max": [1.5, 2.0, 2.5, 3.0, 3.5],
    "max_m_ell": 1,
    "num_mag_radial_basis": 8,
    "use_magmom_one_body": True,
    "num_mag_radial_basis_one_body": 4,
    "pair_repulsion": True,
}
TOY = {"channels": 4, "max_ell": 1, "correlation": 2, "radial_MLP": [8]}


def model_of_kind(kind: str, channels: int = 128, seed: int = 0, **overrides: Any) -> torch.nn.Module:
    """A float64 model, by default with two layers of MACE-OFF's medium shape."""
    from mace import modules  # first: it lets e3nn 0.4.4 load its constants
    from mace.modules import extensions

    # isort: split
    from e3nn import o3

    name, degrees = KINDS[kind][0], ["0e", "1o", "2e"][: 3 if kind == "dielectric" else 2]
    has_dipoles = "Dipole" in KINDS[kind][1]
    arguments = {
        "r_max": 5.0,
        "num_bessel": 8,
        "num_polynomial_cutoff": 5,
        "max_ell": 3,
        "num_interactions": 2,
        "correlation": 3,
        "radial_MLP": [64, 64, 64],
        "interaction_cls_first": "RealAgnosticInteractionBlock",
        "interaction_cls": "RealAgnosticResidualInteractionBlock",
        "hidden_irreps": o3.Irreps("+".join(f"{channels}x{one}" for one in degrees)),
        "MLP_irreps": o3.Irreps("+".join(f"16x{one}" for one in (degrees if has_dipoles else degrees[:1]))),
        "gate": torch.nn.functional.silu,
        "num_elements": len(ELEMENTS),
        "atomic_numbers": list(ELEMENTS),
        "atomic_energies": None if name.startswith("Atomic") else -0.1 * np.array(ELEMENTS),
        "avg_num_neighbors": 40.0,
        **({} if has_dipoles else {"atomic_inter_scale": 0.8, "atomic_inter_shift": 0.1}),
        **{"PolarMACE": _POLAR, "MagneticScaleShiftMACE": _MAGNETIC}.get(name, {}),
        # Its last layer has no scalars to gate its vectors with, and SiLU(0) would switch that layer off.
        **({"MLP_irreps": o3.Irreps("16x1o"), "gate": torch.sigmoid} if kind == "dipole" else {}),
        **overrides,
    }
    arguments["max_ell"] = max(arguments["max_ell"], len(degrees) - 1)
    for key in ("interaction_cls_first", "interaction_cls"):
        arguments[key] = modules.interaction_classes[arguments[key]]
    with default_dtype(torch.float64), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = getattr(modules if has_dipoles else extensions, name)(**arguments)
        _scale_to_order_one(model, kind)
    if kind == "self-consistent":
        return extensions.MagneticSCFMACE(model, n_scf_step=3)
    return extensions.TimeReversalSymmetrizedMACE(model) if kind == "time-reversed" else model


def own_calculator(model: torch.nn.Module, kind: str, **options: Any) -> Any:
    from mace.calculators.mace import MagneticMACECalculator

    if KINDS[kind][1] != "MACE":
        return mace_calculator(model, model_type=KINDS[kind][1], **options)
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    return MagneticMACECalculator(models=[model], default_dtype=dtype, **options)


def own_results(calculator: Any, atoms: Atoms) -> dict[str, Any]:
    with default_dtype(torch.float64):  # the magnetic calculator rounds its results to torch's default type
        calculator.calculate(atoms.copy())
    return calculator.results


def with_inputs(atoms: Atoms) -> Atoms:
    """Return a copy that has every input that any kind takes."""
    atoms, random = atoms.copy(), np.random.default_rng(len(atoms))
    atoms.info.update(charge=-1, spin=2, external_field=np.array([0.1, -0.2, 0.15]))
    atoms.arrays.update(Qs=random.normal(0, 0.3, len(atoms)), REF_magmom=random.normal(0, 0.8, (len(atoms), 3)))
    return atoms


def _scale_to_order_one(model: Any, kind: str) -> None:
    calculator, atoms = own_calculator(model, kind, head=getattr(model, "heads", [None])[-1]), perovskite(1)
    spreads: list[float] = []
    for interaction, product in zip(model.interactions, model.products):
        for weight in product.symmetric_contractions.parameters():
            weight.data *= weight.shape[1] ** 0.5
        with interaction.register_forward_hook(lambda _module, _args, out: spreads.append(out[0].std().item())):
            own_results(calculator, with_inputs(atoms))
        last = next(name for name in ("linear", "linear_2", "magmom_linear") if hasattr(interaction, name))
        getattr(interaction, last).weight.data *= 0.5 / spreads[-1]
    if kind == "polar":  # it divides by the sums of these outputs, which training keeps away from 0
        model.fukui_source_map.linear_2.bias.data += 2.0
        for update in model.field_dependent_charges_maps:
            update.readout.linear_2.bias.data[-2:] += 2.0
            update.readout.linear_2.weight.data *= 0.1
        for weight in model.lr_source_maps.parameters():  # so that no atom's charge is far above 1
            weight.data *= 0.1
    if hasattr(model, "one_body_magmom_const_correction"):
        model.one_body_magmom_const_correction.normal_()
