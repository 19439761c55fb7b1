"""What a pair of atoms adds to each of D3's three sums, in lines that are valid in Python, Triton and C++.

The lines read `dx`, `dy` and `dz`, from an atom to its partner, and the squared length `r2`. They also read the atom's
values `own0`, `own1` and so on, and the partner's, from `other0`. `inside(x)` is 0 for a pair that does not count.
Literals are integers, which are exact in every precision.
"""

from typing import NamedTuple


class Terms(NamedTuple):
    cutoff: str  # a column of `Layout.bricks`
    own: int
    other: int
    lines: tuple[str, ...]
    sums: tuple[str, ...]


# `pull` is the slope of the pair's energy, divided by its length. The sums are the force, and minus twice the virial.
_PULLS = ("px = pull * dx", "py = pull * dy", "pz = pull * dz")
_FORCE_AND_VIRIAL = ("px", "py", "pz", "px * dx", "py * dy", "pz * dz", "py * dz", "px * dz", "px * dy")

# Value 0 is the covalent radius.
_BOND = (
    "per_r = 1 / sqrt(r2)",
    "ratio = (own0 + other0) * per_r",
    "rise = exp(16 - 16 * ratio)",
    "bond = 1 / (1 + rise)",
)
COORDINATION = Terms("near", 1, 1, _BOND, ("inside(bond)",))

# Value 1 is -16 times the slope of the whole energy by the atom's coordination.
_BOND_PULL = "pull = inside(((own1 + other1) * ratio * (per_r * per_r)) * rise * (bond * bond))"
THROUGH_COORDINATION = Terms("near", 2, 2, (*_BOND, _BOND_PULL, *_PULLS), _FORCE_AND_VIRIAL)

# A pair's energy is -C6 * shape, and `fall` is minus the slope of `shape`, divided by the length.
# The partner's values from 5 on are the columns of `Tables.of_pairs`.
_BECKE_JOHNSON = (
    "r4 = r2 * r2",
    "t6 = inside(1 / (r4 * r2 + other6))",
    "e8 = inside(1 / (r4 * r4 + other7))",
    "t8 = other5 * e8",
    "shape = t6 + t8",
    "fall = (6 * r4 * t6) * t6 + (8 * r4 * r2 * e8) * t8",
)
_ZERO = (
    "r = sqrt(r2)",
    "v = 1 / (r * other6 + other8)",
    "w = 1 / (r * other7 + other8)",
    "v2 = v * v",
    "v4 = v2 * v2",
    "w4 = (w * w) * (w * w)",
    "damp6 = 1 / (1 + 6 * v4 * v4 * v4 * v2)",
    "damp8 = 1 / (1 + 6 * (w4 * w4) * (w4 * w4))",
    "per_r2 = 1 / r2",
    "per_r6 = per_r2 * per_r2 * per_r2",
    "t6 = damp6 * per_r6",
    "t8 = other5 * damp8 * per_r6 * per_r2",
    "power6 = 6 - 14 * (1 - damp6) * v * r * other6",
    "power8 = 8 - 16 * (1 - damp8) * w * r * other7",
    "shape = inside(t6 + t8)",
    "fall = inside((t6 * power6 + t8 * power8) * per_r2)",
)


def pair_terms(damping: str) -> Terms:
    """The atom has the weights of its five references, and the partner has its C6 with each of those references.

    The first five sums are minus twice the energy that the atom would have as each reference.
    """
    form, values = (_BECKE_JOHNSON, 8) if damping.startswith("bj") else (_ZERO, 9)
    pull = f"pull = ({' + '.join(f'own{k} * other{k}' for k in range(5))}) * fall"
    return Terms(
        "far", 5, values, (*form, pull, *_PULLS), (*(f"shape * other{k}" for k in range(5)), *_FORCE_AND_VIRIAL)
    )
