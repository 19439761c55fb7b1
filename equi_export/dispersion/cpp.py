"""D3's sums on a CPU, in C++."""

import ctypes
import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from equi_export.dispersion.layout import BRICK, CLOSEST2, MARGIN
from equi_export.dispersion.terms import Terms
from equi_export.kernels.cpp.compiler import compile_library
from equi_export.kernels.cpp.render import read_sources
from equi_export.torch_private.core import address_of_c_function

# A pair's arithmetic is one long chain, on which a core would wait. So the lines of several vectors take turns.
_ABREAST = 4
_GEOMETRY = (
    "dx = load(slots + ahead) - x",
    "dy = load(slots + stride + ahead) - y",
    "dz = load(slots + 2 * stride + ahead) - z",
    "r2 = dx * dx + dy * dy + dz * dz",
    "counts = (r2 < limit2) & (r2 > CLOSEST2) & (left > ahead)",
)
_TERMS = """
using namespace equi_export;
struct Terms {{
  static constexpr int OWN = {terms.own}, OTHER = {terms.other}, SUMS = {sums}, CUTOFF = {cutoff};
  static EQUI_INLINE void add(Vector* sums, const T* own, const T* slots, const T* other, int64_t stride, T x, T y, T z,
                              T limit2, Integers left) {{
    {body}
  }}
}};
extern "C" int sum_pairs(const PairSums* call) {{ return sum_for_all<Terms>(*call); }}
"""


def _body(terms: Terms) -> str:
    lines = [*_GEOMETRY, *(f"other{k} = load(other + {k} * stride + ahead)" for k in range(terms.other)), *terms.lines]
    of_each_vector = re.compile(rf"\b(ahead|{'|'.join(line.split()[0] for line in lines)})\b")
    statements = [f"const auto {line};" for line in lines] + [f"sums[{k}] += {x};" for k, x in enumerate(terms.sums)]
    body = [f"const T own{k} = own[{k}];" for k in range(terms.own)]
    body += [f"constexpr int ahead_{turn} = {turn} * WIDTH;" for turn in range(_ABREAST)]
    for statement in statements:
        masked = statement.replace("inside(", "masked(counts, ")
        body += [of_each_vector.sub(rf"\1_{turn}", masked) for turn in range(_ABREAST)]
    return "\n".join(body)


@functools.cache
def _kernel(terms: Terms, dtype: torch.dtype) -> Any:
    source = [
        read_sources("kernel.h", "lanes.h", "threads.h"),
        f"using T = {'float' if dtype == torch.float32 else 'double'};",
        f"constexpr T MARGIN = {MARGIN}, CLOSEST2 = {CLOSEST2};\nconstexpr int ABREAST = {_ABREAST};",
        Path(__file__).with_name("sums.cpp").read_text(),
        _TERMS.format(terms=terms, sums=len(terms.sums), cutoff=BRICK.index(terms.cutoff), body=_body(terms)),
    ]
    # Without these flags, each square root and each floor would be a branch or a call.
    return ctypes.CDLL(str(compile_library("\n".join(source), ["-fno-math-errno", "-fno-trapping-math"]))).sum_pairs


def sum_pairs(terms: Terms, layout: Any, own: Tensor, other: Tensor, kinds: Tensor) -> Tensor:
    """Return [atoms, sums] in float64. `own` is [atoms, values], and an atom reads `other[kinds[atom], :, partner]`."""
    sums = own.new_zeros(len(own), len(terms.sums), dtype=torch.float64)
    of_slots = torch.from_numpy(other.numpy().take(layout.owners.numpy(), 2))  # `index_select` is slow on a last axis
    floats = (layout.positions, layout.bricks, layout.slots, own, of_slots)
    tensors = (*floats, layout.systems, layout.order, layout.grids, layout.starts, kinds, sums)
    threads = (torch.get_num_threads(), address_of_c_function("torch_parallel_for"))
    words: Any = (len(own), len(layout.owners), *(x.data_ptr() for x in tensors), *threads)
    if _kernel(terms, own.dtype)((ctypes.c_int64 * len(words))(*words)):
        raise RuntimeError("torch's thread pool failed")
    return sums
