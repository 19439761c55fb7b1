"""Compiling a graph without its constants, and writing them into the compiled library afterwards.

Inductor sees a blank in the place of each constant: zeros of the same shape, after a mark. So its code cannot depend on
a weight, and serves every model of the same architecture. The marks show where in the library each constant belongs.
"""

import hashlib
import operator
import re
import zipfile
import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, fx

from equi_export.compiler.tracing.rewrites import drop_unused, graph_modules
from equi_export.package.errors import ExportError

# A constant of at most this many bytes has no room for a mark, and Inductor would write its values into the code.
_SMALL_BYTES = 128
_NUMBER_BITS = 32


def _bits(number: int, count: int) -> bytes:
    """One byte for each bit, which is a valid value of every type, bool too."""
    return bytes(number >> i & 1 for i in range(count))


_MARK = _bits(int.from_bytes(hashlib.sha256(b"equi_export blank").digest()[:12], "little") | 1, 96)


class Template(NamedTuple):
    """An archive that was compiled with blanks."""

    members: dict[str, bytes]  # each compressed
    library: str  # the member that holds the blanks
    places: list[tuple[int, int]]  # a blank's number, and its offset in the library


class Blanks:
    """Takes the constants out of a graph. Small integers stay, since they say more of its structure than of weights."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.constants: list[Tensor] = []
        self.description: list[object] = []  # all that is left of them in the graph
        for one in graph_modules(module):
            _pad_small_floats(one)
            for name, value in _constants_of(one).items():
                is_small = value.nbytes <= _SMALL_BYTES
                kept = value.tolist() if is_small else None
                self.description.append((name, value.shape, value.stride(), value.dtype, value.device, kept))
                if not is_small:
                    one.register_buffer(name, self._blank_for(value))

    def _blank_for(self, value: Tensor) -> Tensor:
        blank, mark = torch.zeros_like(value), _MARK + _bits(len(self.constants), _NUMBER_BITS)
        _bytes_of(blank)[: len(mark)] = torch.tensor(list(mark), dtype=torch.uint8, device=blank.device)
        self.constants.append(value if value.stride() == blank.stride() else torch.empty_like(blank).copy_(value))
        return blank

    def template_of(self, archive: Path) -> Template:
        with zipfile.ZipFile(archive) as compiled:
            members = {name: compiled.read(name) for name in compiled.namelist()}
        [library], [source] = ([name for name in members if name.endswith(end)] for end in (".so", "wrapper.cpp"))
        places = [
            (sum(bit << i for i, bit in enumerate(found[1])), found.start())
            for found in re.finditer(re.escape(_MARK) + b"([\0\1]{%d})" % _NUMBER_BITS, members[library])
        ]
        # A blank may be missing because nothing reads it. But then the library must hold no other in its place.
        listed = Counter(size for size in map(int, re.findall(rb"\]\.data_size = (\d+);", members[source])))
        foreign = listed - Counter(self.constants[number].nbytes for number, _ in places)
        if len(dict(places)) < len(self.constants) and (not listed or max(foreign, default=0) > _SMALL_BYTES):
            raise ExportError("Inductor has rearranged a constant, so the weights cannot be written into its package")
        return Template({name: zlib.compress(content, 1) for name, content in members.items()}, library, places)

    def fill(self, template: Template, archive: Path) -> None:
        with zipfile.ZipFile(archive, "w") as filled:
            for name, compressed in template.members.items():
                content = bytearray(zlib.decompress(compressed))
                for number, offset in template.places if name == template.library else ():
                    values = _bytes_of(self.constants[number]).cpu().numpy()
                    memoryview(content)[offset : offset + len(values)] = values.data
                filled.writestr(name, content)


def _constants_of(module: fx.GraphModule) -> dict[str, Tensor]:
    """`simplify` has made each a buffer. One that is not raises an error here, and does not slip into the cache."""
    names = dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="get_attr"))
    return {name: module.get_buffer(name) for name in names if isinstance(operator.attrgetter(name)(module), Tensor)}


def _bytes_of(dense: Tensor) -> Tensor:
    """Return a view of a tensor with no gaps, as its memory holds it."""
    return dense.detach().as_strided([dense.numel()], [1]).view(torch.uint8)


def _pad_small_floats(module: fx.GraphModule) -> None:
    """A scale or a shift differs from one model to the next, so it becomes the start of a longer constant."""
    buffers = _constants_of(module)
    for node in list(module.graph.find_nodes(op="get_attr")):
        value = buffers.get(node.target)
        if value is None or not value.is_floating_point() or not 0 < value.nbytes <= _SMALL_BYTES:
            continue
        padded, layout = value.new_zeros(2 * _SMALL_BYTES // value.itemsize), torch.empty_like(value)
        padded.as_strided(layout.shape, layout.stride()).copy_(value)
        module.register_buffer(name := f"{node.name}_padded", padded)
        with module.graph.inserting_after(node):
            source = module.graph.get_attr(name)
        with module.graph.inserting_after(source):
            view = module.graph.call_function(
                torch.ops.aten.as_strided.default, (source, [*layout.shape], [*layout.stride()])
            )
        view.meta["val"] = value
        node.replace_all_uses_with(view)
    drop_unused(module)
    module.recompile()
