"""What an export needs of Inductor, all of which is under a private name."""

import contextlib
import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from torch._export.utils import _is_preservable_cia_op, _special_op_to_preserve_cia
from torch._inductor import aoti_compile_and_package, config, inductor_prims, ir, lowering
from torch._inductor.codecache import _HEADER_DIR
from torch._inductor.cpp_builder import CppBuilder
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch.export import ExportedProgram
from torch.export.exported_program import _override_composite_implicit_decomp

from equi_export.torch_private.tracing import Op, before_each_call, overloads_of

# Makes Inductor store a value, with the given strides, where it would compute it again for each reader.
STORE_OP = inductor_prims.force_stride_order
# torch 2.11 lacks this option.
HAS_MARCH_OPTION = hasattr(config.cpp, "march")
HAS_LINE_TABLES_OPTION = hasattr(config.aot_inductor, "enable_line_tables")
PRECOMPILED_HEADERS = Path(_HEADER_DIR)


@contextlib.contextmanager
def probing_the_compiler() -> Iterator[None]:
    """Inductor compiles a test for each vector instruction set, for some seconds. Let that run beside the block."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pick_vec_isa)  # Inductor asks again later, and would then meet any failure itself
        yield


def compile_in(folder: Path, program: ExportedProgram, options: dict[str, Any], for_gpu: bool) -> Path:
    """Return AOTInductor's archive. It would leave all its files in its cache, where nothing reads or removes them."""
    # It writes a GPU kernel's binary once in a process, and packs that same file whenever the kernel comes again.
    output = Path(tempfile.mkdtemp(dir=_folder_of_process(os.getpid()).name if for_gpu else folder))
    try:
        with config.patch({"aot_inductor.output_path": str(output)}):  # it refuses this one among the `options`
            return Path(aoti_compile_and_package(program, package_path=f"{folder}/blank.pt2", inductor_configs=options))
    finally:
        for file in [*output.rglob("*.wrapper*"), *output.rglob("*.weights.*")]:
            file.unlink(missing_ok=True)


@functools.cache
def _folder_of_process(_pid: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="equi_export-")


@contextlib.contextmanager
def compiling_side_by_side(before_link: Callable[[], object]) -> Iterator[None]:
    """Within the block, AOTInductor compiles its wrapper while it compiles its kernels. It has no hooks for this."""
    build, wrappers = CppBuilder.build, []

    def build_or_start(builder: CppBuilder) -> None:
        target = builder.get_target_file_path()
        if target.endswith(".wrapper.o"):
            wrappers.append(pool.submit(build, builder))
            return
        if target.endswith(".so"):
            for wrapper in wrappers:
                wrapper.result()
            before_link()
        build(builder)

    with ThreadPoolExecutor(1) as pool, mock.patch.object(CppBuilder, "build", build_or_start):
        yield


def avoiding_spills() -> contextlib.AbstractContextManager[Any]:
    """Within the block, Inductor times only those configurations of a GPU kernel that spill the least.

    Its own option is one limit for all kernels. But a sine always takes some stack, and past the limit none is timed.
    """

    def limit_spills(tuner: CachingAutotuner, *_: Any) -> None:
        tuner.inductor_meta["spill_threshold"] = min(launcher.n_spills or 0 for launcher in tuner.launchers)

    return before_each_call(CachingAutotuner, "benchmark_all_configs", limit_spills)


def with_cuda_home(folder: Path) -> contextlib.AbstractContextManager[Any]:
    """Within the block, Inductor takes `folder` for CUDA's toolkit. torch reads $CUDA_HOME only as it is imported."""
    return mock.patch("torch.utils.cpp_extension.CUDA_HOME", str(folder))


@contextlib.contextmanager
def keeping_composites_whole(ops: Iterable[Op]) -> Iterator[None]:
    """torch takes a composite op such as `linear` apart before any tracer sees it. Only this stops that."""
    composite = [one for op in ops for one in overloads_of(op) if _is_preservable_cia_op(one)]
    with _override_composite_implicit_decomp(dict.fromkeys(composite, _special_op_to_preserve_cia)):
        yield


def lower_to_call(stand_in: Any, op: Any) -> None:
    """Make Inductor call LibTorch's `op` wherever a graph has `stand_in`. No option does that for one op."""
    lowering.add_needs_realized_inputs(stand_in)
    lowering.register_lowering(stand_in, type_promotion_kind=None)(lowering.fallback_handler(op, False))


def never_reuse_result(op: Any) -> None:
    """Keep Inductor from writing anything else where `op`'s result or first operand is. They may be the same memory."""

    @lowering.register_lowering(op, type_promotion_kind=None)
    def lower(*arguments: Any) -> Any:
        arguments = (ir.TensorBox(ir.ExternKernel.realize_input(arguments[0])), *arguments[1:])
        result = lowering.fallback_handler(op, False)(*arguments)
        V.graph.never_reuse_buffers.update([result.get_name(), arguments[0].get_name()])
        return result


@contextlib.contextmanager
def quiet_about_fallbacks() -> Iterator[None]:
    """Inductor logs a warning for each use of an op that it leaves to LibTorch, even one that the user asked for."""

    def is_other(record: logging.LogRecord) -> bool:
        return "missing a c-shim implementation" not in str(record.msg)

    logger = logging.getLogger("torch._inductor.ir")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)
