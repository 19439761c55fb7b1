"""From a traced graph to AOTInductor's archive."""

import contextlib
import functools
import inspect
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from equi_export.compiler.inductor.assumptions import LARGEST_GPU_SIZE, margin, unproven_assumptions
from equi_export.compiler.inductor.blanks import Blanks
from equi_export.compiler.inductor.cpu_arch import inductor_options
from equi_export.compiler.inductor.native import LIBRARY, NativeCode, accept
from equi_export.compiler.inductor.reuse import Compiled, compiled_once
from equi_export.compiler.log import Log, warn
from equi_export.compiler.subject import Subject
from equi_export.compiler.tracing.rewrites import graph_modules
from equi_export.compiler.tracing.signature import Signature
from equi_export.compiler.tracing.trace import OUTPUT_TYPES, Traced
from equi_export.kernels.cpp.compiler import CompilerError, on_search_path
from equi_export.kernels.triton.launch import kernel_of
from equi_export.kernels.triton.passes import Form
from equi_export.package.errors import ExportError
from equi_export.torch_private import inductor
from equi_export.torch_private.core import pytree
from equi_export.torch_private.tracing import evaluate_size

_COMPILES = itertools.count()  # of this process


class _Entry(torch.nn.Module):
    """The flat graph under the model's own signature, behind the package's input checks."""

    def __init__(self, traced: Traced, signature: Signature, assumptions: Sequence[sympy.Basic]) -> None:
        super().__init__()
        self.body = traced.graph
        self.names, self.shapes, self.bounds = list(signature.tensors), traced.shapes, traced.bounds
        # Sizes of one name are equal, unless a host has left the ghosts out of one.
        firsts = {label: symbol for symbol, label in reversed(traced.labels.items())}
        self.unhosted = {symbol: firsts[label] for symbol, label in traced.labels.items()}
        shorter = [symbol <= first for symbol, first in self.unhosted.items() if symbol != first]
        self.margin = margin(sympy.And(*assumptions, *shorter)) if assumptions or shorter else sympy.Integer(0)
        self.assumptions = _in_words(traced, assumptions) or "no more rows in owned than there are atoms"
        leaves, self.structure = pytree.tree_flatten(traced.outputs)
        self.fixed = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, OUTPUT_TYPES)}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sizes: dict[Any, Any] = {}
        for expression, size in zip(itertools.chain(*self.shapes), itertools.chain(*(x.shape for x in inputs))):
            sizes.setdefault(expression, size)

        value = functools.partial(evaluate_size, sizes=sizes)
        assumed = (value(self.margin), self.assumptions)
        accepted = []
        for x, shape, name in zip(inputs, self.shapes, self.names):
            unhosted = [value(e.xreplace(self.unhosted)) for e in shape]
            bounds = [self.bounds.get(e, (0, None)) for e in shape]
            accepted.append(accept(x, list(map(value, shape)), unhosted, bounds, name, *assumed))
        outputs = iter(self.body(*accepted))
        leaves = [self.fixed[i] if i in self.fixed else next(outputs) for i in range(self.structure.num_leaves)]
        return pytree.tree_unflatten(leaves, self.structure)


def _entry_for(traced: Traced, signature: Signature, assumptions: Sequence[sympy.Basic]) -> tuple[_Entry, list[str]]:
    """torch.export matches dynamic sizes to parameters by name, and its releases disagree on *args."""
    names = [*(f"positional_{i}" for i in range(len(signature.args))), *signature.kwargs]

    class Entry(_Entry):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return self.run(*args, **kwargs)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ["self_", *names]]
    Entry.forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return Entry(traced, signature, assumptions), names


def build(traced: Traced, subject: Subject, folder: Path) -> tuple[Path, Traced]:
    """Return the archive, which lies in `folder`, and `traced` with the sizes that it takes."""
    options = subject.options
    if subject.device.type == "cuda":
        traced = _within_gpu_sizes(traced)
    try:
        native = NativeCode(traced.graph, subject.device.type, options.cpu_arch, subject.kind == "potential")
        if options.log.folder:
            _dump_kernels(traced.graph, native, options.log)
        blanks = Blanks(traced.graph)
        compile_graph = functools.partial(_compile_with_checks, traced, subject.signature, native, blanks, folder)
        with inductor.quiet_about_fallbacks() if options.fallback_ops else contextlib.nullcontext():
            compiled = compiled_once(compile_graph, traced, subject, blanks, native.digest)
    except CompilerError as error:
        raise ExportError(str(error)) from error
    _warn_of_size_limits(traced, compiled.assumptions)
    blanks.fill(compiled.template, archive := folder / "compiled.pt2")
    return archive, traced._replace(assumptions=[*traced.assumptions, *compiled.assumptions])


def _within_gpu_sizes(traced: Traced) -> Traced:
    bounds = {
        size: (low, min(high or LARGEST_GPU_SIZE, LARGEST_GPU_SIZE)) for size, (low, high) in traced.bounds.items()
    }
    return traced._replace(bounds=bounds)  # type: ignore[arg-type]


def _dump_kernels(module: fx.GraphModule, native: NativeCode, log: Log) -> None:
    sources = {f"{name}.cpp": source for name, (source, _) in native.sources.items()}
    node: Any
    for node in (node for one in graph_modules(module) for node in one.graph.nodes):
        if node.target is torch.ops.equi_export.triton_polynomial.default:
            name, addressing, *_, group, _, form = node.args
            kernel, _ = kernel_of(name, tuple(addressing), node.meta["val"][0].dtype, group, Form(*form))
            sources[f"{kernel.__name__}.py"] = kernel.src
    for name, source in sources.items():
        log.dump(name, source)


def _compile_with_checks(
    traced: Traced, signature: Signature, native: NativeCode, blanks: Blanks, folder: Path
) -> Compiled:
    of_tracer = list(traced.assumptions)
    archive, found = _compile(traced, signature, of_tracer, native, folder)
    of_inductor = [one for one in found if one not in of_tracer]
    if of_inductor:  # they are known only now, so the checks for them take a second compile
        archive, again = _compile(traced, signature, of_tracer + of_inductor, native, folder)
        if not set(again) <= set(of_tracer + of_inductor):
            raise ExportError(
                f"Inductor assumed {_in_words(traced, again)} of the sizes, and other things the time before"
            )
    return Compiled(blanks.template_of(archive), of_inductor)


def _warn_of_size_limits(traced: Traced, of_inductor: Sequence[sympy.Basic]) -> None:
    if traced.assumptions:
        sizes = _in_words(traced, traced.assumptions)
        warn(f"traced the model's ops for sizes with {sizes}, as the example has, and the package refuses others.")
    if of_inductor:
        warn(
            f"found that Inductor compiled this model for sizes with {_in_words(traced, of_inductor)}, as the example "
            "has, and the package refuses others. Naming the op that needs that in `fallback_ops` lifts it."
        )


def _in_words(traced: Traced, conditions: Sequence[sympy.Basic]) -> str:
    return " and ".join(map(str, traced.describe(conditions)))


def _compile(
    traced: Traced, signature: Signature, checked: Sequence[sympy.Basic], native: NativeCode, folder: Path
) -> tuple[Path, list[sympy.Basic]]:
    args, kwargs = signature.call_with(
        [x.new_zeros(hints) for x, hints in zip(signature.tensors.values(), traced.hints)]
    )
    entry, names = _entry_for(traced, signature, checked)
    shapes = iter(traced.shapes)
    free = torch.export.Dim.DYNAMIC(max=LARGEST_GPU_SIZE) if native.device_type == "cuda" else torch.export.Dim.DYNAMIC

    def axes(leaf: Any) -> Any:
        sizes = next(shapes) if isinstance(leaf, Tensor) else []
        return {dim: free for dim, size in enumerate(sizes) if not size.is_number} or None

    dynamic = dict(zip(names, pytree.tree_map(axes, [*args, *kwargs.values()])))
    on_link_path = on_search_path("LIBRARY_PATH", [folder])  # Inductor takes library names, but no folders for them
    with torch.no_grad(), on_link_path, native.building(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's own use of it
        program = torch.export.export(entry, args, kwargs, dynamic_shapes=dynamic)
        # Tuning on made-up data could favour a configuration that spills registers.
        with inductor.avoiding_spills() if native.is_potential else contextlib.nullcontext():
            archive = inductor.compile_in(folder, program, _options(native, folder), native.device_type == "cuda")
    return archive, unproven_assumptions(program, traced.shapes, traced.bounds)


def _options(native: NativeCode, folder: Path) -> dict[str, Any]:
    options = {
        "aot_inductor.custom_ops_to_c_shims": native.declarations,
        "aot_inductor.custom_op_libs": [LIBRARY],
        # Inductor adds entries to this dict. It gets a new one, or they would stay in torch's settings.
        "aot_inductor.metadata": {},
        # Freezing would compute with the constants, which are blanks.
        "freezing": False,
        # Otherwise the thread count of this process is compiled in.
        "cpp.dynamic_threads": True,
        # Planning for one thread, Inductor leaves serial code unguarded in parallel regions, where it races.
        "cpp.threads": max(2, torch.get_num_threads()),
        # Whether it fuses such reductions or not, Inductor then assumes sizes like the example's.
        "triton.mix_order_reduction": False,
        **inductor_options(native.arch, folder),
    }
    if inductor.HAS_LINE_TABLES_OPTION:
        options["aot_inductor.enable_line_tables"] = False
    # Precompiling torch's headers costs twice what it saves in one compile.
    if not next(_COMPILES) and not inductor.PRECOMPILED_HEADERS.is_dir():
        options["aot_inductor.precompile_headers"] = False
    if native.keeps_memory:
        # Inductor would leave a loop over edges scalar for its lookups, though exponentials take most of its time.
        options["cpp.enable_tiling_heuristics"] = False
    if native.has_loops:
        # A loop that never runs returns its inputs' memory, which Inductor takes to be free by then.
        options |= {"allow_buffer_reuse": False, "inplace_buffers": False}
    return options
