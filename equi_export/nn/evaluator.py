"""The module that holds a polynomial's coefficients and hands its calls to a backend."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from equi_export.kernels import aten, ops, registry, selection, torchscript
from equi_export.kernels.call import Call, arrange
from equi_export.kernels.dense import DensePlan, evaluate_dense, plan_dense
from equi_export.nn.recording import record
from equi_export.polynomial.flatten import flatten
from equi_export.polynomial.paths import PathSum
from equi_export.torch_private.core import is_under_a_transform, real_tensors, version_of

PICKLE_FORMAT = 1


@functools.lru_cache(maxsize=64)
def _prepare_terms(path_sum: PathSum) -> tuple[str, aten.TermPlan, list[int]]:
    return registry.register(flatten(path_sum)), *aten.plan_terms(path_sum)


def same_coefficients(given: Tensor, exact: Tensor) -> bool:
    """Whether `given` is `exact` up to rounding. A float64 checkpoint may once have been float32."""
    precision = max(torch.finfo(given.dtype).eps, torch.finfo(torch.float32).eps) if given.is_floating_point() else 0
    given = given.detach().to("cpu", torch.float64)
    return given.shape == exact.shape and torch.allclose(given, exact, rtol=precision, atol=precision)


class Evaluator(torch.nn.Module):
    """Evaluates a `PathSum` on the backend in use.

    The buffer `coefficients` has rank 1, because Inductor fails on views of rank-0 buffers. It stays float64
    through every cast, so a module loses no digits by `.float().double()`.
    """

    # TorchScript reads these annotations, so this file does not postpone them.
    coefficients: Tensor
    table: Tensor
    term_plan: aten.TermPlan
    dense_plan: DensePlan
    input_sizes: list[int]
    __jit_ignored_attributes__ = ("path_sum", "_exact", "_table", "_checked")

    def __init__(self, path_sum: PathSum, *, dense: bool = False, device: torch.device | None = None) -> None:
        super().__init__()
        self.path_sum = path_sum
        self.input_sizes, self.num_outputs = list(path_sum.input_sizes), len(path_sum.output_sizes)
        self.dense = dense or path_sum.is_dense
        self.has_kernel = not self.dense and any(path.factors for path in path_sum.paths)
        table: list[int] = []
        if self.dense:
            self.dense_plan = plan_dense(path_sum)
        else:
            self.kernel_name, self.term_plan, table = _prepare_terms(path_sum)
        with real_tensors():
            self._exact = torch.tensor(path_sum.coefficients, dtype=torch.float64, device="cpu")
        self._table = table
        self.register_buffer("coefficients", torch.tensor(path_sum.coefficients, dtype=torch.float64, device=device))
        self.register_buffer("table", torch.tensor(table, dtype=torch.int64, device=device), persistent=False)
        self._checked: tuple[int, int] | None = None

    def forward(
        self,
        inputs: list[Tensor],
        input_indices: dict[int, Tensor] | None = None,
        output_rows: dict[int, int] | None = None,
        output_indices: dict[int, Tensor] | None = None,
        math_dtype: torch.dtype | None = None,
    ) -> list[Tensor]:
        """The outputs, in the widest of the inputs' types and `math_dtype`."""
        gathers: dict[int, Tensor] = {} if input_indices is None else input_indices
        rows: dict[int, int] = {} if output_rows is None else output_rows
        scatters: dict[int, Tensor] = {} if output_indices is None else output_indices
        dtype = inputs[0].dtype if len(inputs) > 0 else torch.empty(0).dtype
        if math_dtype is not None:
            dtype = math_dtype
        for x in inputs:
            dtype = torch.promote_types(dtype, x.dtype)
        # Long sums of products lose too much in half precision; BLAS widens its own.
        working = dtype if self.dense else torch.promote_types(dtype, torch.float32)
        if torch.jit.is_scripting() or torch.jit.is_tracing():
            return [y.to(dtype) for y in self._evaluate_in_torchscript(inputs, gathers, rows, scatters, working)]
        else:  # TorchScript leaves this branch uncompiled
            call = arrange(self.input_sizes, self.num_outputs, inputs, gathers, rows, scatters)
            call = call._replace(inputs=[x.to(working) for x in inputs])
            recorded = None if torch.compiler.is_compiling() else record(self, call)
            return [y.to(dtype) for y in recorded or self.evaluate(call, working)]

    def _evaluate_in_torchscript(
        self,
        inputs: list[Tensor],
        gathers: dict[int, Tensor],
        output_rows: dict[int, int],
        scatters: dict[int, Tensor],
        dtype: torch.dtype,
    ) -> list[Tensor]:
        inputs = torchscript.gather(self.input_sizes, inputs, gathers, dtype)
        rows = torchscript.count_rows(inputs, output_rows, scatters, self.coefficients)
        return torchscript.scatter(self._evaluate_rows(inputs, rows, dtype), rows, output_rows, scatters)

    def _evaluate_rows(self, inputs: list[Tensor], rows: int, dtype: torch.dtype) -> list[Tensor]:
        """Evaluate with plain torch ops, on inputs that have been gathered."""
        device = inputs[0].device if len(inputs) > 0 else self.coefficients.device
        if hasattr(self, "dense_plan"):  # TorchScript compiles only the branch that this picks
            return evaluate_dense(self.dense_plan, self.coefficients.to(device, dtype), inputs, rows)
        else:
            return aten.evaluate_terms(
                self.term_plan, self.table.to(device), self.coefficients.to(device), inputs, dtype
            )

    def evaluate(self, call: Call, dtype: torch.dtype) -> Sequence[Tensor]:
        backend = selection.select(call.inputs[0].device.type) if self.has_kernel else "aten"
        if backend != "aten":
            if torch.compiler.is_compiling():
                return ops.evaluate(ops.Route(backend), self.kernel_name, call)
            self.refuse_edited_coefficients()
            return ops.evaluate(ops.Route(backend, id(self)), self.kernel_name, call)
        return aten.scatter_rows(call, self._evaluate_rows(aten.gather_rows(call), call.rows, dtype))

    def refuse_edited_coefficients(self) -> None:
        """Kernels have the coefficients compiled in, and an edit of the buffer must not go unnoticed."""
        buffer = self.coefficients
        if type(buffer) is not Tensor or buffer.is_meta or is_under_a_transform(buffer):
            return
        state = (id(buffer), 0 if buffer.is_inference() else version_of(buffer))
        # Reading a GPU buffer stalls the stream, so there it is read only after a change.
        if buffer.is_cpu or state != self._checked:
            with real_tensors():
                unchanged = torch.equal(buffer.cpu(), self._exact) or same_coefficients(buffer, self._exact)
            if not unchanged:
                raise RuntimeError(
                    "a layer's `coefficients` buffer was edited, but its fused kernel is built from the "
                    'descriptor. Build the layer from a new descriptor, or use equi_export.backend("aten").'
                )
            self._checked = state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Evaluator":
        device = fn(torch.empty(0, dtype=torch.float32, device=self.coefficients.device)).device
        self._place(self._exact if self.coefficients.is_meta else self.coefficients, device)
        return self

    def _place(self, coefficients: Tensor, device: torch.device) -> None:
        self.coefficients = coefficients.to(device, torch.float64, copy=coefficients is self._exact)
        self.table = torch.tensor(self._table, dtype=torch.int64, device=device)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        unexpected, errors = rest
        # The key is optional: checkpoints from cuEquivariance lack it.
        given = state_dict.get(prefix + "coefficients", self._exact)
        if not same_coefficients(given, self._exact):
            errors.append(
                f"{prefix}coefficients differs from this layer's descriptor: the checkpoint comes from "
                "other irreps, another normalisation or another Clebsch-Gordan convention."
            )
        unexpected += [key for key in state_dict if key.startswith(prefix) and key != prefix + "coefficients"]
        self._place(self._exact, torch.device("cpu") if self.coefficients.is_meta else self.coefficients.device)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": PICKLE_FORMAT,
            "paths": self.path_sum.to_plain(),
            "dense": self.dense,
            "coefficients": self.coefficients,
            "training": self.training,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > PICKLE_FORMAT:
            raise RuntimeError("this module was pickled by a newer equi_export: upgrade to open it")
        coefficients = state["coefficients"]
        Evaluator.__init__(self, PathSum.from_plain(state["paths"]), dense=state["dense"], device=coefficients.device)
        self.coefficients, self.training = coefficients, state["training"]

    def extra_repr(self) -> str:
        return f"{len(self.path_sum.paths)} {'dense' if self.dense else 'channel-wise'} paths"
