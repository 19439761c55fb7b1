"""Small MACE models, by name."""

import functools

import numpy as np

from tests.support import ELEMENTS, small_mace
from tests.workloads import mace_of_shape

source = functools.cache(mace_of_shape)  # of the `cuda_package` with the same family and shape


def cuet_config(**options):
    from mace.modules.wrapper_ops import CuEquivarianceConfig

    return CuEquivarianceConfig(
        **{"enabled": True, "layout": "ir_mul", "group": "O3_e3nn", "optimize_all": True, **options}
    )


def multi_head():
    """The blocks of MPA-0 and OMAT-0, in the reduced basis, with one element that its package leaves out."""
    from tests.workloads import mace_model

    elements = (*ELEMENTS, 79)
    return mace_model(
        "mpa0",
        "8x0e+8x1o",
        elements,
        radial_MLP=[16, 16],
        use_reduced_cg=True,
        heads=["first", "second"],
        atomic_energies=np.array([[-0.1], [-0.3]]) * elements,
        atomic_inter_scale=[1.0, 0.8],
        atomic_inter_shift=[0.1, -0.2],
    )


VARIANTS = {
    "mp0": small_mace,
    "multi-head": multi_head,
    "cuet": lambda: small_mace("off23", max_ell=2, cueq_config=cuet_config()),
    "off23": lambda: small_mace("off23", "4x0e+4x1o+4x2e", max_ell=2),
    "cuet in mul_ir": lambda: small_mace(max_ell=1, use_reduced_cg=True, cueq_config=cuet_config(layout="mul_ir")),
    "nonlinear": lambda: small_mace(
        max_ell=1,
        interaction_cls_first="RealAgnosticResidualNonLinearInteractionBlock",
        interaction_cls="RealAgnosticResidualNonLinearInteractionBlock",
        use_agnostic_product=True,
    ),
    "attention": lambda: small_mace(
        max_ell=1,
        interaction_cls="RealAgnosticAttResidualInteractionBlock",
        apply_cutoff=False,
        distance_transform="Soft",
    ),
    "omol": lambda: small_mace("omol", "4x0e+4x1o", max_ell=1, correlation=2, radial_MLP=[6]),
    "three layers": lambda: small_mace(
        hidden="5x0e", max_ell=1, num_interactions=3, correlation=2, use_last_readout_only=True
    ),
}
