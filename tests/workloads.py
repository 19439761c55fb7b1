"""The models and structures that the benchmarks, tests and examples run on.

The models have a published MACE's architecture and seeded weights. Fresh MACE weights give forces
near 1e-3 eV/Å and leave the higher-order terms idle, which would hide a wrong kernel, so they are
scaled until both matter.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.build import molecule
from scipy.spatial.transform import Rotation

from equi_export.potentials.mace import default_dtype

MP_ELEMENTS = (*range(1, 84), *range(89, 95))
HIDDEN_IRREPS = {"small": "128x0e", "medium": "128x0e+128x1o", "large": "128x0e+128x1o+128x2e"}
# For trying code out, never for timing.
TOY_SHAPE = {"hidden": "4x0e+4x1o", "elements": (1, 6, 8, 22, 38), "max_ell": 1, "correlation": 2, "radial_MLP": [8]}
FAMILIES: dict[str, dict[str, Any]] = {
    "mp0": {
        "interaction_cls_first": "RealAgnosticResidualInteractionBlock",
        "interaction_cls": "RealAgnosticResidualInteractionBlock",
    },
    "mpa0": {
        "interaction_cls_first": "RealAgnosticDensityInteractionBlock",
        "interaction_cls": "RealAgnosticDensityResidualInteractionBlock",
        "distance_transform": "Agnesi",
        "pair_repulsion": True,
    },
    "mh1": {
        "interaction_cls_first": "RealAgnosticResidualNonLinearInteractionBlock",
        "interaction_cls": "RealAgnosticResidualNonLinearInteractionBlock",
        "apply_cutoff": False,
        "use_agnostic_product": True,
    },
    "off23": {
        "interaction_cls_first": "RealAgnosticInteractionBlock",
        "interaction_cls": "RealAgnosticResidualInteractionBlock",
        "r_max": 5.0,
        "num_bessel": 8,
    },
}
# MACE-OMOL's inputs, on the blocks of MH-1.
FAMILIES["omol"] = {
    **FAMILIES["mh1"],
    "use_embedding_readout": True,
    "embedding_specs": {
        name: {"type": "categorical", "per": "graph", "in_dim": 1, "emb_dim": 8, "num_classes": 11, "offset": offset}
        for name, offset in (("total_charge", 5), ("total_spin", 0))
    },
}
# The published widths of MH-1 and OMOL, as keywords of `mace_model`.
PUBLISHED_SIZES: dict[str, dict[str, Any]] = {
    "mh1": {
        "hidden": "512x0e+512x1o",
        "edge_irreps": "128x0e+128x1o",
        "use_edge_irreps_first": True,
        "distance_transform": "Agnesi",
        "pair_repulsion": True,
    },
    "omol": {
        "hidden": "1024x0e+1024x1o+1024x2e",
        "edge_irreps": "128x0e+128x1o+128x2e",
        "num_interactions": 3,
        "correlation": 2,
        "num_bessel": 8,
    },
}


def perovskite(repeat: int | tuple[int, int, int], seed: int = 1) -> Atoms:
    """Rattled SrTiO3: 5 atoms a cell, each with about 74 neighbours within 6 Å."""
    sites = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0), (0, 0.5, 0.5), (0.5, 0, 0.5)]
    atoms = Atoms("SrTiO3", scaled_positions=sites, cell=[3.905] * 3, pbc=True).repeat(repeat)
    atoms.rattle(0.05, seed=seed)
    return atoms


def perovskite_of(atoms: int) -> Atoms:
    """The block of whole cells, at most twice as long as it is wide, whose size is nearest."""
    widths = range(1, round((atoms / 5) ** (1 / 3)) + 2)
    blocks = [(a, b, c) for a in widths for b in (a, a + 1) for c in range(b, 2 * a + 1)]
    return perovskite(min(blocks, key=lambda block: (abs(5 * np.prod(block) - atoms), block[2])))


def _scattered(count: int, volume: float, random: np.random.Generator) -> tuple[np.ndarray, float]:
    """Random points in a periodic cube with `volume` Å³ for each, none very close to another, and the cube's side."""
    side = (count * volume) ** (1 / 3)
    points = np.empty((0, 3))
    while len(points) < count:
        candidate = side * random.random(3)
        offsets = np.abs(points - candidate)
        if (np.linalg.norm(np.minimum(offsets, side - offsets), axis=1) > 0.75 * volume ** (1 / 3)).all():
            points = np.concatenate([points, candidate[None]])
    return points, side


def melt(count: int = 400, symbols: str = "O Ti Sr Fe Ni Cr", volume: float = 13.0) -> Atoms:
    """A disordered solid. Unlike a crystal it has pairs at every distance, so it reads every row of a table."""
    random = np.random.default_rng(1)
    positions, side = _scattered(count, volume, random)
    return Atoms(random.choice(symbols.split(), count), positions, cell=[side] * 3, pbc=True)


def new_crystals() -> Iterator[Atoms]:
    """Endless cells of ten atoms, each with two to five elements that are drawn anew."""
    random, cell = np.random.default_rng(1), perovskite((2, 1, 1))
    while True:
        atoms = cell.copy()
        atoms.numbers = random.choice(random.choice(MP_ELEMENTS, random.integers(2, 6), replace=False), len(cell))
        atoms.rattle(0.15, rng=random)
        yield atoms


def liquid_water(molecules: int = 128) -> Atoms:
    """Molecules at random places and angles, at 1 g/cm³."""
    oxygens, side = _scattered(molecules, 29.9, np.random.default_rng(1))
    bonds = np.array([(0, 0, 0), (0.757, 0.586, 0), (-0.757, 0.586, 0)])
    turned = bonds @ Rotation.random(molecules, random_state=1).as_matrix()
    return Atoms("OH2" * molecules, (oxygens[:, None] + turned).reshape(-1, 3), cell=[side] * 3, pbc=True)


def benzene_and_ethanol() -> Atoms:
    """21 atoms in vacuum, for which the fixed cost of a call matters most."""
    ethanol = molecule("CH3CH2OH")
    ethanol.translate((0, 0, 3.5))
    atoms = molecule("C6H6") + ethanol
    atoms.center(vacuum=8.0)
    return atoms


def with_idle_paths(model: Any, weight: float = 0.0) -> Any:
    """Switch off all but two paths of a MACE's last convolution, as training often does."""
    block = model.interactions[-1]
    last_layer = list(block.conv_tp_weights.parameters())[-1]
    last_layer.data[:, 2 * block.conv_tp.instructions[0].path_shape[0] :] *= weight
    return model


def with_idle_columns(model: Any, shuffled: bool = False) -> Any:
    """Give a MACE the zeros that the published MP-0 medium is reported to have, in the layer after each convolution.

    Of that layer's 128 output channels for l > 0, 35 live after the first convolution, and none after the last.
    """
    for block, share in zip(model.interactions, (35 / 128, 0)):
        channels = block.linear.irreps_out[0].mul
        order = (
            torch.randperm(channels, generator=torch.Generator().manual_seed(0)) if shuffled else torch.arange(channels)
        )
        idle = order[round(share * channels) :]
        for step, weights in zip(block.linear.instructions, block.linear.weight_views()):
            if block.linear.irreps_out[step.i_out].ir.l:
                weights.data[:, idle] = 0
    return model


def mace_calculator(model: torch.nn.Module, **options: Any) -> Any:
    from mace.calculators import MACECalculator

    weight = next(model.parameters())
    with default_dtype(weight.dtype):  # the calculator sets it for the whole process
        name = str(weight.dtype).removeprefix("torch.")
        return MACECalculator(models=[model], device=weight.device.type, default_dtype=name, **options)


def mace_model(
    family: str = "mp0",
    hidden: str = HIDDEN_IRREPS["medium"],
    elements: Sequence[int] = MP_ELEMENTS,
    seed: int = 0,
    **overrides: Any,
) -> torch.nn.Module:
    """A float64 MACE, by default shaped like MACE-MP-0 medium. `elements` must hold O, Ti and Sr."""
    from mace import modules  # first: it lets e3nn 0.4.4 load its constants

    # isort: split
    from e3nn import o3

    arguments = {
        "r_max": 6.0,
        "num_bessel": 10,
        "num_polynomial_cutoff": 5,
        "max_ell": 3,
        "num_interactions": 2,
        "correlation": 3,
        "radial_MLP": [64, 64, 64],
        "hidden_irreps": o3.Irreps(hidden),
        "MLP_irreps": o3.Irreps("16x0e"),
        "gate": torch.nn.functional.silu,
        "num_elements": len(elements),
        "atomic_numbers": list(elements),
        "atomic_energies": -0.1 * np.array(elements, dtype=float),
        "avg_num_neighbors": 62.0,
        "atomic_inter_scale": 1.0,
        "atomic_inter_shift": 0.1,
        "use_reduced_cg": False,
        **FAMILIES[family],
        **overrides,
    }
    if isinstance(arguments.get("edge_irreps"), str):
        arguments["edge_irreps"] = o3.Irreps(arguments["edge_irreps"])
    for key in ("interaction_cls_first", "interaction_cls"):
        if isinstance(arguments[key], str):
            arguments[key] = getattr(modules, arguments[key])
    with default_dtype(torch.float64), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = modules.ScaleShiftMACE(**arguments)
        _scale_to_order_one(model)
    return model.requires_grad_(True)


def mace_of_shape(family: str, shape: str) -> torch.nn.Module:
    if shape == "published":  # which is medium for the other families
        return mace_model(family, **PUBLISHED_SIZES.get(family, {}))
    return mace_model(family, **TOY_SHAPE) if shape == "toy" else mace_model(family, HIDDEN_IRREPS[shape])


def sevennet_model(name: str) -> torch.nn.Module:
    """A trained SevenNet by its name, or "toy": a narrow, two-layer 7net-0 with seeded weights."""
    from sevenn.model_build import build_E3_equivariant_model
    from sevenn.util import load_checkpoint

    if name != "toy":
        return load_checkpoint(name).build_model()
    narrow = {"channel": 4, "lmax": 1, "num_convolution_layer": 2, "irreps_manual": False, "conv_denominator": 2.0}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build_E3_equivariant_model({**load_checkpoint("7net-0").config, **narrow, "scale": 9.0, "shift": -1.0})


def allegro_model(symbols: Sequence[str], dtype: str = "float32", **overrides: Any) -> torch.nn.Module:
    """An Allegro with seeded weights, by default of two layers with 64 scalar and 32 tensor channels, up to l = 2."""
    from allegro.model import AllegroModel
    from nequip.utils.global_state import set_global_state

    arguments = {
        "r_max": 5.0,
        "l_max": 2,
        "num_layers": 2,
        "num_scalar_features": 64,
        "num_tensor_features": 32,
        "radial_chemical_embed": {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"},
        "avg_num_neighbors": 10.0,
        "per_type_energy_scales": 30.0,
        "per_type_energy_shifts": -3.0,
    }
    with default_dtype(torch.float64):  # which NequIP sets for the whole process
        set_global_state()
        return AllegroModel(seed=1, model_dtype=dtype, type_names=list(symbols), **arguments | overrides).eval()


def nequip_calculator(model: Any) -> Any:
    from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform
    from nequip.integrations.ase import NequIPCalculator

    names, cutoff = model.metadata["type_names"].split(), float(model.metadata["r_max"])
    transforms = [ChemicalSpeciesToAtomTypeMapper(names, dict(zip(names, names))), NeighborListTransform(r_max=cutoff)]
    return NequIPCalculator(model, device="cpu", transforms=transforms)


def _scale_to_order_one(model: Any) -> None:
    def largest_force() -> float:
        return float(np.abs(mace_calculator(model, head=model.heads[-1]).get_forces(perovskite(1))).max())

    spreads: list[float] = []
    for interaction, product in zip(model.interactions, model.products):
        for weight in product.symmetric_contractions.parameters():
            weight.data *= weight.shape[1] ** 0.5
        with interaction.register_forward_hook(lambda _module, _args, out: spreads.append(out[0].std().item())):
            largest_force()
        last_linear = interaction.linear if hasattr(interaction, "linear") else interaction.linear_2
        last_linear.weight.data *= 0.3 / spreads[-1]
    model.scale_shift.scale *= 2.0 / largest_force()
