"""Keeping what Inductor compiled, for the next model of the same architecture."""

import hashlib
import pickle
from collections.abc import Callable
from typing import NamedTuple

import sympy
import torch
from torch import Tensor

from equi_export.compiler.inductor.blanks import Blanks, Template
from equi_export.compiler.subject import Subject
from equi_export.compiler.tracing.rewrites import calls_ops_of_the_user, graph_modules
from equi_export.compiler.tracing.trace import OUTPUT_TYPES, Traced
from equi_export.files import source_digest
from equi_export.kernels.cache import cache_directory
from equi_export.kernels.sealed import publish_sealed, read_sealed
from equi_export.torch_private.core import pytree
from equi_export.torch_private.inductor import config

# Read as this module is imported: the files may be edited later, while this process goes on running the old ones.
_OUR_SOURCE = source_digest()


class Compiled(NamedTuple):
    template: Template
    assumptions: list[sympy.Basic]  # those of Inductor about the sizes, which the package checks


def compiled_once(
    compile_graph: Callable[[], Compiled], traced: Traced, subject: Subject, blanks: Blanks, native_digest: str
) -> Compiled:
    """Call `compile_graph`, unless the cache has its result for this very graph, software and machine."""
    log = subject.options.log
    key = (_graph(traced, subject), blanks.description, native_digest, _setting(subject.device))
    entry = cache_directory() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.compiled"
    if (content := read_sealed(entry)) is not None:
        log.stage("reusing the compiled code of an earlier export")
        return pickle.loads(content)
    log.stage("compiling the package")
    compiled = compile_graph()
    if not calls_ops_of_the_user(traced.graph):  # a graph names such an op, but does not say what it compiles to
        publish_sealed(entry, pickle.dumps(compiled))
    return compiled


def _graph(traced: Traced, subject: Subject) -> object:
    """All that the compile reads of the graph, of its arguments and of its results."""
    signature = subject.signature
    example = pytree.tree_map_only(Tensor, lambda x: (x.dtype, x.device), (signature.args, signature.kwargs))
    outputs = pytree.tree_map_only(OUTPUT_TYPES, type, traced.outputs)
    structures = [str(pytree.tree_structure(tree)) for tree in (example, outputs)]
    arguments = (list(signature.tensors), pytree.tree_leaves((example, outputs)), structures)
    sizes = (traced.shapes, traced.hints, traced.bounds, traced.labels, traced.assumptions)
    return [one.code for one in graph_modules(traced.graph)], arguments, sizes


def _setting(device: torch.device) -> object:
    settings = config.save_config_portable() | {"aot_inductor.metadata": None}  # which other compiles add to
    software = (_OUR_SOURCE, torch.__version__, torch.version.git_version, settings)
    state = (torch.get_num_threads(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled())
    if device.type != "cuda":
        return software, state
    import triton

    gpu = (torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))
    return software, state, gpu, triton.__version__
