"""Choosing a form for each convolution of a CUDA package.

The first form that fits the GPU's registers is chosen by that count alone. Then, for as long as the budget lasts, the
other forms are compiled and timed against it.
"""

import contextlib
import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.compiler.log import Progress, warn
from equi_export.kernels.call import Call
from equi_export.kernels.problems import empty_outputs, problem_of
from equi_export.kernels.triton.launch import kernel_of, prepare_launch
from equi_export.kernels.triton.passes import FORMS, Form
from equi_export.kernels.triton.render import parameters
from equi_export.package.manifest import FormFacts, KernelChoice, Manifest
from equi_export.polynomial.form import PER_ROW
from equi_export.torch_private.core import ASSERT_OP

BUDGET_VARIABLE, _DEFAULT_SECONDS = "EQUI_EXPORT_TUNING_SECONDS", 60
# With more, fewer than 12 warps fit a multiprocessor, and they no longer hide each other's waits for memory.
MOST_REGISTERS = 168
# With fewer, a time is that of the launch.
_FEWEST_ROWS = 20_000
# A smaller gain may be noise.
_LEAST_GAIN = 1.03
_POLYNOMIAL = torch.ops.equi_export.triton_polynomial.default
_TYPES = {"*fp32": torch.float32, "*fp64": torch.float64, "*i32": torch.int32, "i32": 2}


def choose_forms(
    module: fx.GraphModule, typical_inputs: Callable[[], Sequence[Tensor]], progress: Progress
) -> Manifest:
    """Set the form of each convolution in the graph, unless it has only one. The facts are the choices."""
    seconds, by_node, convolutions = _budget(), {}, {}
    for node in module.graph.find_nodes(op="call_function", target=_POLYNOMIAL):
        key = (node.args[0], tuple(node.args[1]), node.meta["val"][0].dtype, node.args[6])
        if key[-1] != PER_ROW and key not in convolutions:
            convolutions[key] = _Convolution(key, node.meta["val"][0].device)
        if key in convolutions and len(convolutions[key].forms) > 1:
            by_node[node] = convolutions[key]
    heavy = list(dict.fromkeys(by_node.values()))
    if not heavy:
        return {"kernel_forms": []}
    progress(f"choosing the forms of {len(heavy)} kernels")
    with threads_that_parse(torch.get_num_threads()) as pool:
        list(pool.map(_Convolution.choose_by_count, heavy))
        deadline = time.monotonic() + seconds
        rivals = [(one, form) for form in FORMS for one in heavy if form in one.forms]
        list(pool.map(lambda rival: time.monotonic() < deadline and rival[0].compile(rival[1]), rivals))
    if seconds:
        try:
            _Rehearsal(module, by_node).run(*typical_inputs())
        except torch.OutOfMemoryError:
            warn("lacked the GPU memory to time all forms of its kernels")
    for node, convolution in by_node.items():
        node.update_arg(8, list(convolution.chosen))
    module.recompile()
    return {"kernel_forms": [one.described() for one in heavy]}


@contextlib.contextmanager
def threads_that_parse(count: int) -> Iterator[ThreadPoolExecutor]:
    """Triton calls `ast.parse`, which fails in Python 3.11.7 if a garbage collection lets another thread in."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with ThreadPoolExecutor(count) as pool:
            yield pool
    finally:
        if was_collecting:
            gc.enable()


def _budget() -> float:
    text = os.environ.get(BUDGET_VARIABLE, str(_DEFAULT_SECONDS))
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"{BUDGET_VARIABLE} must be a number of seconds, got {text!r}")
    return float(text)


class _Convolution:
    """`key` is the polynomial's name, the addressing, the type and the group."""

    def __init__(self, key: Any, device: torch.device) -> None:
        self.key, self.device = key, device
        # Forms often come to the same kernel, above all with few channels.
        first_forms = {kernel_of(*key, form)[0].__name__: form for form in reversed(FORMS)}
        self.forms = [form for form in FORMS if form in first_forms.values()]
        self.tried: dict[Form, FormFacts] = {}
        self.chosen = self.forms[0]

    def compile(self, form: Form) -> FormFacts:
        if form not in self.tried:
            kernel, plan = kernel_of(*self.key, form)
            kinds = parameters(problem_of(*self.key[:3]), plan).values()
            with torch.cuda.device(self.device):
                compiled = kernel.warmup(*map(_TYPES.__getitem__, kinds), grid=(1,), num_warps=plan.warps)
                compiled[1, 1, 1]  # loads it, which is when Triton learns its registers
            self.tried[form] = {"registers": compiled.n_regs, "spilled_bytes": 4 * compiled.n_spills}
        return self.tried[form]

    def choose_by_count(self) -> None:
        def excess(form: Form) -> tuple[int, int]:
            facts = self.compile(form)
            return facts["spilled_bytes"], max(0, facts["registers"] - MOST_REGISTERS)

        self.chosen = next((form for form in self.forms if not any(excess(form))), None) or min(self.forms, key=excess)

    def choose_by_time(self, call: Call, tour: Sequence[Tensor]) -> None:
        if call.rows < _FEWEST_ROWS or len(self.tried) < 2 or "microseconds" in self.tried[self.chosen]:
            return
        allowed = self.tried[self.chosen]["spilled_bytes"]
        rivals = [form for form in self.forms if form in self.tried and self.tried[form]["spilled_bytes"] <= allowed]
        times = {form: self._microseconds(call, tour, form) for form in rivals}
        for form, microseconds in times.items():
            self.tried[form]["microseconds"] = round(microseconds, 1)
        if _LEAST_GAIN * min(times.values()) < times[self.chosen]:
            self.chosen = min(times, key=times.__getitem__)

    def _microseconds(self, call: Call, tour: Sequence[Tensor], form: Form) -> float:
        from triton.testing import do_bench

        kernel, plan, grid, arguments, _ = prepare_launch(self.key[0], call, self.key[-1], tour, form)
        return 1e3 * do_bench(lambda: kernel[grid](*arguments, num_warps=plan.warps), 2, 20, return_mode="median")

    def described(self) -> KernelChoice:
        return {
            "kernel": kernel_of(*self.key, self.chosen)[0].__name__,
            "form": str(self.chosen),
            "chosen_by": "time" if "microseconds" in self.tried[self.chosen] else "count",
            "tried": {str(form): self.tried[form] for form in self.forms if form in self.tried},
        }


class _Rehearsal(fx.Interpreter):
    """Runs the graph to give each convolution its real indices, which decide its time. The floats do not.

    So our kernels give made-up floats and need no compile, and no assertion is made on what follows from those.
    """

    def __init__(self, module: fx.GraphModule, convolutions: dict[fx.Node, _Convolution]) -> None:
        super().__init__(module)
        self.convolutions = convolutions

    def run_node(self, node: fx.Node) -> Any:
        args: Any = self.fetch_args_kwargs_from_env(node)[0]
        if node in self.convolutions:
            self.convolutions[node].choose_by_time(Call(*args[1:6]), args[7])
        if node.target is _POLYNOMIAL:
            return [y.fill_(0.1) for y in empty_outputs(args[0], Call(*args[1:6]))]
        if node.target is torch.ops.equi_export.triton_multiply_blocks.default:
            return args[0].new_full((len(args[0]), args[-1]), 0.1)
        return None if node.target is ASSERT_OP else super().run_node(node)
