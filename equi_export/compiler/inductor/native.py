"""The C++ that is linked into a package, and the ops through which its graph calls it.

AOTInductor calls an op that is declared as a C shim directly, by the symbol
`aoti_torch_<device>_<op>`, so a package needs no op to be registered where it runs.
"""

import contextlib
import functools
import hashlib
import operator
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.cpp_extension import include_paths

from equi_export.compiler.tracing.rewrites import graph_modules
from equi_export.kernels import block_product, distinct, exchange, ops, tiles  # noqa: F401  they define some of the ops below
from equi_export.kernels.call import Call
from equi_export.kernels.cpp.compiler import compile_object, link_archive, object_key
from equi_export.kernels.cpp.program import FLAGS, braces
from equi_export.kernels.cpp.render import RUNTIME_SOURCES, read_sources, render, symbol
from equi_export.kernels.problems import problem_of
from equi_export.kernels.schedule import Problem
from equi_export.torch_private.core import ASSERT_OP
from equi_export.torch_private.inductor import STORE_OP, compiling_side_by_side, never_reuse_result
from equi_export.torch_private.tracing import written_alike

# Inductor keeps 300 MB of precompiled headers for each command line, and this name is part of that. So it never varies.
LIBRARY = "equi_export_kernels"
_OP_LIBRARY = torch.library.Library("equi_export_linked", "DEF")
_OPS = torch.ops.equi_export_linked

_OP_LIBRARY.define(
    "equi_accept(Tensor input, SymInt[] sizes, SymInt[] unhosted_sizes, int[] lower, int[] upper, ScalarType dtype,"
    " str name, str dtype_name, SymInt margin, str assumptions) -> Tensor"
)
_OP_LIBRARY.define("equi_require(Tensor value, Tensor held, str message) -> Tensor")
_OP_LIBRARY.define("equi_hand_over(Tensor result) -> Tensor")
_OP_LIBRARY.impl("equi_hand_over", lambda result: result.new_empty(result.shape), "Meta")
_OP_LIBRARY.impl("equi_accept", lambda input, sizes, *_: input.new_empty(sizes), "Meta")
_OP_LIBRARY.impl("equi_require", lambda value, *_: value.new_empty(value.shape), "Meta")
never_reuse_result(_OPS.equi_accept.default)  # it may be the caller's own memory
never_reuse_result(_OPS.equi_require.default)  # it is the value's memory
_EXCHANGE = torch.ops.equi_export.exchange_rows.default
never_reuse_result(_EXCHANGE)  # with no host, it is the operand's memory

_KERNEL, _PROGRAM = torch.ops.equi_export.cpp_polynomial.default, torch.ops.equi_export.run_in_tiles.default
_IN, _OUT, _LIST, _TEXT = "AtenTensorHandle", "AtenTensorHandle*", "const int64_t*, int64_t", "const char*"
# The ops that shims.cpp defines, with their C parameters.
_SHIMS = {
    _OPS.equi_accept.default: (_IN, *[_LIST] * 4, "int32_t", _TEXT, _TEXT, "int64_t", _TEXT, _OUT),
    _OPS.equi_hand_over.default: (_IN, _OUT),
    _EXCHANGE: (_IN, "int64_t", "int32_t", _OUT),
}
_CPU_SHIMS = {
    _OPS.equi_require.default: (_IN, _IN, _TEXT, _OUT),
    torch.ops.equi_export.multiply_blocks.default: (_IN, _IN, _IN, _IN, "int64_t", _OUT),
    torch.ops.equi_export.find_distinct.default: (_IN, _IN, _OUT, _OUT, _OUT),
}


def _harmless(text: str) -> str:
    """Inductor pastes strings into C++ as they are."""
    return re.sub(r"[^\w \[\]'.,:<>=!*+()-]", "_", text, flags=re.ASCII)


def accept(
    tensor: Tensor,
    sizes: Sequence[Any],
    unhosted_sizes: Sequence[Any],
    bounds: Sequence[tuple[int, int | None]],
    name: str,
    margin: Any,
    assumptions: str,
) -> Tensor:
    """Return an input after the package has checked its type and shape and made it contiguous.

    A negative `margin` means that the call's sizes break the compiler's `assumptions`.
    """
    lower, upper = [low for low, _ in bounds], [-1 if high is None else high for _, high in bounds]
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    texts = (_harmless(name), dtype_name, margin, _harmless(assumptions))
    return _OPS.equi_accept.default(tensor, sizes, unhosted_sizes, lower, upper, tensor.dtype, *texts)


class NativeCode:
    """Rewrites a graph to call C++ directly, and builds the library that it then needs.

    A potential reads its inputs in place, since nothing in it writes to them. On the CPU its kernels write to memory
    that outlives the call, and results are copied out of that.
    """

    def __init__(self, module: fx.GraphModule, device_type: str, arch: str, is_potential: bool) -> None:
        self.device_type, self.arch, self.is_potential = device_type, arch, is_potential
        self.keeps_memory = is_potential and device_type == "cpu"
        self.sources: dict[str, tuple[str, Sequence[str]]] = {}  # of kernels and programs, with their flags
        self.declarations: dict[Any, list[str]] = {
            op: [f"AOTITorchError aoti_torch_{device}_{op.overloadpacket.__name__}({', '.join(types)})"]
            for device, shims in ((device_type, _SHIMS), ("cpu", _CPU_SHIMS))
            for op, types in shims.items()
        }
        loop = torch.ops.higher_order.while_loop
        self.has_loops = any(node.target is loop for one in graph_modules(module) for node in one.graph.nodes)
        # A loop's result could be a constant's own memory.
        if self.keeps_memory or (self.has_loops and device_type == "cpu"):
            [output] = module.graph.find_nodes(op="output")
            with module.graph.inserting_before(output):
                hand_over = _OPS.equi_hand_over.default
                output.args = fx.map_arg(output.args, lambda y: module.graph.call_function(hand_over, (y,)))
        self._entry_points: list[str] = []
        for graph_module in graph_modules(module):
            graph = graph_module.graph
            _store_operands_once(graph)
            for node in graph.find_nodes(op="call_function", target=_KERNEL):
                self._link_kernel(node)
            for node in graph.find_nodes(op="call_function", target=_PROGRAM):
                self._link_program(node)
            for node in graph.find_nodes(op="call_function", target=ASSERT_OP):
                node.update_arg(1, _harmless(str(node.args[1])))
                if device_type == "cpu":
                    _link_assertion(node)
            _copy_loop_operands(graph)
            graph_module.recompile()

    def _link_kernel(self, node: Any) -> None:
        call = Call(*node.args[1:])
        problem = problem_of(node.args[0], call.addressing, node.meta["val"][0].dtype)
        name, inputs, indices = symbol(problem), _names("x", call.inputs), _names("index", call.indices)
        self._add_kernels({name: problem})
        self._entry_points.append(f'extern "C" const equi_export::Kernel {name};')
        start = f"call_kernel({name}, {braces(*inputs)}, {braces(*indices)}, rows"
        self._link(node, f"{name}_{len(indices)}", start, inputs | indices, {"rows": call.rows})

    def _link_program(self, node: Any) -> None:
        name, tensors, edges, atoms, _ = node.args
        program, inputs = tiles.PROGRAMS[name], _names("x", tensors)
        self._add_kernels(program.problems)
        self.sources[name] = (program.source, FLAGS)
        self._entry_points.append(f'extern "C" const equi_export::Program {name};')
        start = f"call_program({name}, {braces(*inputs)}, edges, atoms, {braces(*program.output_sizes)}"
        self._link(node, name, start, inputs, {"edges": edges, "atoms": atoms})

    def _add_kernels(self, problems: dict[str, Problem]) -> None:
        self.sources |= {name: (render(problem), ()) for name, problem in problems.items() if name not in self.sources}

    def _link(self, node: Any, name: str, start: str, tensors: dict[str, Any], sizes: dict[str, Any]) -> None:
        """Give a node an op of its own, since a shim cannot return a list. `start` begins the C++ call in it."""
        counts, outputs = _names("rows", node.args[-1]), _names("y", node.meta["val"])
        op = _defined_op(
            f"call_{name}", (*tensors,), (*sizes, *counts), tuple(int(y.shape[1]) for y in outputs.values())
        )
        if op not in self.declarations:
            kinds = {"AtenTensorHandle": tensors, "int64_t": sizes | counts, "AtenTensorHandle*": outputs}
            parameters = ", ".join(f"{kind} {one}" for kind, names in kinds.items() for one in names)
            self.declarations[op] = [declaration := f"AOTITorchError aoti_torch_cpu_call_{name}({parameters})"]
            body = f"return equi_export::{start}, {braces(*counts)}, {braces(*outputs)});"
            self._entry_points.append(f'extern "C" {declaration} {{ {body} }}')
        with node.graph.inserting_before(node):
            linked = node.graph.call_function(op, (*tensors.values(), *sizes.values(), *counts.values()))
        if len(outputs) > 1:
            node.replace_all_uses_with(linked)
        else:
            for item in list(node.users):
                assert item.target is operator.getitem
                item.replace_all_uses_with(linked)
                node.graph.erase_node(item)
        node.graph.erase_node(node)

    @property
    def digest(self) -> str:
        """Covers the library's source, the compiler and the CPU that it compiles for."""
        keys = " ".join(object_key(source, flags, self.arch) for source, flags in self._sources_and_flags)
        return hashlib.sha256(keys.encode()).hexdigest()

    @contextlib.contextmanager
    def building(self, folder: Path) -> Iterator[None]:
        """Put the static `LIBRARY` in `folder`. It is built while Inductor works, which takes one core."""
        archive = folder / f"lib{LIBRARY}.a"
        with ThreadPoolExecutor(max(1, torch.get_num_threads() - 1)) as pool:
            objects = [pool.submit(compile_object, *job, self.arch) for job in self._sources_and_flags]
            library = pool.submit(lambda: link_archive([one.result() for one in objects], archive))
            try:
                with compiling_side_by_side(before_link=lambda: wait([library])):
                    yield
            except KeyboardInterrupt:
                pool.shutdown(cancel_futures=True)
                raise
            except Exception:
                library.result()  # if the build failed, its error says more than the linker's
                raise
            library.result()

    @functools.cached_property
    def _sources_and_flags(self) -> list[tuple[str, Sequence[str]]]:
        header, host, arena, shims = (
            resources.files("equi_export.aoti").joinpath(name).read_text("utf-8")
            for name in ("shims.h", "host.h", "arena.h", "shims.cpp")
        )
        header = read_sources("kernel.h") + header
        # Hidden, so that packages from different releases can share a process.
        hidden = ["-fvisibility=hidden"]
        flags = [*hidden, *(f"-I{folder}" for folder in include_paths()), f"-DEQUI_TORCH={torch.__version__}"]
        switches = [f"-DEQUI_KEEPS_MEMORY={self.keeps_memory:d}", f"-DEQUI_BORROWS={self.is_potential:d}"]
        return [
            (read_sources(*RUNTIME_SOURCES), hidden),
            (header + host + arena + shims, [*flags, *switches]),
            ("\n".join([header, *self._entry_points]), flags),
            *self.sources.values(),
        ]


def _names(stem: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{stem}{i}": value for i, value in enumerate(values)}


@functools.cache
def _defined_op(name: str, tensors: tuple[str, ...], sizes: tuple[str, ...], widths: tuple[int, ...]) -> Any:
    """Its results are matrices of these `widths`, and the last `sizes` are their rows."""
    parameters = ", ".join([*(f"Tensor {x}" for x in tensors), *(f"SymInt {n}" for n in sizes)])
    _OP_LIBRARY.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * len(widths))})")

    def shapes(first: Tensor, *rest: Any) -> Any:
        empty = tuple(first.new_empty(shape) for shape in zip(rest[-len(widths) :], widths))
        return empty if len(empty) > 1 else empty[0]

    torch.library.register_fake(f"equi_export_linked::{name}", shapes, lib=_OP_LIBRARY)
    return getattr(_OPS, name).default


def _copy_loop_operands(graph: fx.Graph) -> None:
    """Give a loop tensors of its own to read. AOTInductor frees one that is a view again on every turn, and crashes."""
    loop: Any
    for loop in graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop):
        with graph.inserting_before(loop):
            operands = [
                graph.call_function(_OPS.equi_hand_over.default, (x,))
                if x.op == "call_function" and isinstance(x.meta.get("val"), Tensor)
                else x
                for x in loop.args[3]
            ]
        loop.update_arg(3, tuple(operands))


def _store_operands_once(graph: fx.Graph) -> None:
    """Inductor would compute and store an operand again for each of our kernels that reads it."""
    ours = torch.ops.equi_export
    kernels = [_KERNEL, _PROGRAM, ours.triton_polynomial.default, ours.triton_multiply_blocks.default]
    for node in list(graph.nodes):
        value = node.meta.get("val")
        readers = [user for user in node.users if user.target in kernels]
        readers += [user for user in node.users if readers and user.target is _OPS.equi_hand_over.default]
        if len(readers) > 1 and node.op == "call_function" and isinstance(value, Tensor) and value.ndim in (1, 2):
            # The operand's other readers take the stored one too, or what it was computed from would be kept for them.
            strides = [value.shape[1], 1] if value.ndim == 2 else [1]
            with graph.inserting_after(node):
                stored = graph.call_function(STORE_OP, (node, strides))
            node.replace_all_uses_with(stored, delete_user_cb=functools.partial(operator.is_not, stored))


def _link_assertion(node: fx.Node) -> None:
    """Inductor may put its own `throw` inside a parallel region, where it would abort the process."""
    held: Any = node.args[0]
    if len(held.users) == 1:  # nothing would keep the new node alive
        return
    graph, require = node.graph, _OPS.equi_require.default
    with graph.inserting_after(held):
        checked = graph.call_function(require, (held, *node.args))
    graph.erase_node(node)
    for user in [user for user in held.users if user is not checked]:
        if user.target is torch.ops.aten.where.self and _picks_a_whole_input(user, held):
            user.target, user.args = require, (user.args[1], held, checked.args[2])  # which saves a copy of that input
        else:
            user.replace_input_with(held, checked)


def _picks_a_whole_input(where: Any, held: fx.Node) -> bool:
    condition, picked, _ = where.args
    if condition is not held or picked.op != "placeholder":
        return False
    return written_alike(*((x.meta["val"].shape, x.meta["val"].dtype) for x in (picked, where)))
