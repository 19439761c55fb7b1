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
_OP_LIBRARY.define("equi_require(Tensor held, str message) -> Tensor")
_OP_LIBRARY.define("equi_hand_over(Tensor result) -> Tensor")
_OP_LIBRARY.impl("equi_hand_over", lambda result: result.new_empty(result.shape), "Meta")
_OP_LIBRARY.impl("equi_accept", lambda input, sizes, *_: input.new_empty(sizes), "Meta")
_OP_LIBRARY.impl("equi_require", lambda held, _: torch.empty_like(held), "Meta")
never_reuse_result(_OPS.equi_accept.default)  # it may be the caller's own memory
_EXCHANGE = torch.ops.equi_export.exchange_rows.default
never_reuse_result(_EXCHANGE)  # with no host, it is the operand's memory

CPP_KERNELS = (torch.ops.equi_export.cpp_polynomial.default, torch.ops.equi_export.cpp_polynomial_in_tiles.default)
_IN, _OUT, _LIST, _TEXT = "AtenTensorHandle", "AtenTensorHandle*", "const int64_t*, int64_t", "const char*"
# The ops that shims.cpp defines, with their C parameters.
_SHIMS = {
    _OPS.equi_accept.default: (_IN, *[_LIST] * 4, "int32_t", _TEXT, _TEXT, "int64_t", _TEXT, _OUT),
    _OPS.equi_hand_over.default: (_IN, _OUT),
    _EXCHANGE: (_IN, "int64_t", "int32_t", _OUT),
}
_CPU_SHIMS = {
    _OPS.equi_require.default: (_IN, _TEXT, _OUT),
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
        self.problems: dict[str, Problem] = {}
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
            for node in [node for node in graph.nodes if node.target in CPP_KERNELS]:
                self._link_kernel(node)
            for node in graph.find_nodes(op="call_function", target=ASSERT_OP):
                node.update_arg(1, _harmless(str(node.args[1])))
                if device_type == "cpu":
                    _link_assertion(node)
            _copy_loop_operands(graph)
            graph_module.recompile()

    def _link_kernel(self, node: fx.Node) -> None:
        arguments: Any = node.args
        name, call = arguments[0], Call(*arguments[1:6])
        tiled, product, _ = arguments[6:] or (None, (), None)
        problem = problem_of(name, call.addressing, node.meta["val"][0].dtype)
        sizes = [int(y.shape[1]) for y in node.meta["val"]]
        op = self._declare(problem, len(call.indices), tiled, sizes)
        with node.graph.inserting_before(node):
            linked = node.graph.call_function(op, (*call.inputs, *call.indices, *product, call.rows, *call.output_rows))
        if len(call.output_rows) > 1:
            node.replace_all_uses_with(linked)
        else:
            for item in list(node.users):
                assert item.target is operator.getitem
                item.replace_all_uses_with(linked)
                node.graph.erase_node(item)
        node.graph.erase_node(node)

    def _declare(self, problem: Problem, num_indices: int, tiled: int | None, sizes: list[int]) -> Any:
        """One op for each kernel, since a shim cannot return a list. `tiled` is the operand of a `Tiling`."""
        kernel, product = symbol(problem), [] if tiled is None else ["classes", "weights", "plan"]
        name = "_".join(map(str, ["call", kernel, num_indices, *([tiled, *sizes] if product else [])]))
        inputs = [f"x{i}" for i in range(len(problem.polynomial.input_sizes))]
        indices = [f"index{i}" for i in range(num_indices)]
        counts, outputs = ([f"{stem}{i}" for i in range(len(sizes))] for stem in ("rows", "y"))
        if not hasattr(_OPS, name):
            schema = [*(f"Tensor {x}" for x in inputs + indices + product), *(f"SymInt {n}" for n in ["rows", *counts])]
            _OP_LIBRARY.define(f"{name}({', '.join(schema)}) -> ({', '.join(['Tensor'] * len(sizes))})")

            def shapes(first: Tensor, *rest: Any) -> Any:
                empty = tuple(first.new_empty(shape) for shape in zip(rest[-len(sizes) :], sizes))
                return empty if len(empty) > 1 else empty[0]

            torch.library.register_fake(f"equi_export_linked::{name}", shapes, lib=_OP_LIBRARY)
        op = getattr(_OPS, name).default
        if op not in self.declarations:
            parameters = [
                *(f"AtenTensorHandle {x}" for x in inputs + indices + product),
                *(f"int64_t {n}" for n in ["rows", *counts]),
                *(f"AtenTensorHandle* {y}" for y in outputs),
            ]
            declaration = f"AOTITorchError aoti_torch_cpu_{name}({', '.join(parameters)})"
            lists = ["{" + ", ".join(names) + "}" for names in (inputs, indices, counts, outputs)]
            tiling = [f"{{{tiled}, {', '.join(product)}}}"] if product else []
            arguments = ", ".join([kernel, *lists[:2], "rows", *lists[2:], *tiling])
            self.declarations[op], self.problems[kernel] = [declaration], problem
            self._entry_points += [
                f'extern "C" const equi_export::Kernel {kernel};',
                f'extern "C" {declaration} {{ return equi_export::call_kernel({arguments}); }}',
            ]
        return op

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
    def _sources_and_flags(self) -> list[tuple[str, list[str]]]:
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
            *((render(problem), []) for problem in self.problems.values()),
        ]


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
    kernels = [*CPP_KERNELS, ours.triton_polynomial.default, ours.triton_multiply_blocks.default]
    for node in list(graph.nodes):
        value = node.meta.get("val")
        readers = [user for user in node.users if user.target in kernels]
        if len(readers) > 1 and node.op == "call_function" and isinstance(value, Tensor):
            # The operand's other readers take the stored one too, or what it was computed from would be kept for them.
            source = _before_idle_views(node)
            strides = [value.shape[1], 1] if value.ndim == 2 else [1]
            with graph.inserting_after(source):
                stored = graph.call_function(STORE_OP, (source, strides))
            source.replace_all_uses_with(stored, delete_user_cb=functools.partial(operator.is_not, stored))


def _before_idle_views(node: Any) -> fx.Node:
    """The computed value that `node` is, past any views that leave its shape as it was."""
    while node.target is torch.ops.aten.view.default and node.args[0].op == "call_function":
        before = node.args[0].meta.get("val")
        if before is None or not written_alike(before.shape, node.meta["val"].shape):
            break
        node = node.args[0]
    return node


def _link_assertion(node: fx.Node) -> None:
    """Inductor may put its own `throw` inside a parallel region, where it would abort the process."""
    held: Any = node.args[0]
    if len(held.users) > 1:  # otherwise nothing would keep the new node alive
        with node.graph.inserting_after(held):
            checked = node.graph.call_function(_OPS.equi_require.default, node.args)
        node.graph.erase_node(node)
        held.replace_all_uses_with(checked, delete_user_cb=lambda user: user is not checked)
