"""Generated kernels as torch ops, with derivatives of any order and a batching rule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from equi_export.kernels.call import Call
from equi_export.kernels.cpp.launch import launch
from equi_export.kernels.legacy_vmap import each_in_turn
from equi_export.kernels.problems import check_operands, empty_outputs
from equi_export.kernels.registry import backward_name, lookup, tangent_name
from equi_export.kernels.triton.grouping import RowIndex
from equi_export.kernels.triton.launch import evaluate_triton, triton_polynomial
from equi_export.polynomial.form import PER_ROW, SHARED
from equi_export.torch_private.core import is_legacy_batched


class Route:
    """The backend of a layer's call, and what its derivatives reuse of it."""

    def __init__(self, backend: str, layer: int = 0) -> None:
        self.backend, self.layer = backend, layer
        self.row_indices: dict[int, RowIndex] = {}


Evaluate = Callable[[Route, str, Call], Sequence[Tensor]]


@torch.library.custom_op("equi_export::cpp_polynomial", mutates_args=(), device_types="cpu")
def cpp_polynomial(
    name: str, addressing: list[int], inputs: list[Tensor], indices: list[Tensor], rows: int, output_rows: list[int]
) -> list[Tensor]:
    call = Call(addressing, inputs, indices, rows, output_rows)
    check_operands(name, call)
    outputs = empty_outputs(name, call)
    launch(name, addressing, inputs, indices, rows, outputs)
    return outputs


@cpp_polynomial.register_fake
def _(name: str, *call: Any) -> list[Tensor]:
    return empty_outputs(name, Call(*call))


def evaluate(route: Route, name: str, call: Call) -> Sequence[Tensor]:
    """Run the polynomial registered as `name` on a backend with generated kernels."""
    # An op's own autograd serves torch.compile but not torch.func; a Function is the other way round.
    if torch.compiler.is_compiling():
        return _call_op(route, name, call)
    frame = _CallFrame(route, name, call)
    if any(map(is_legacy_batched, call.inputs)):
        return each_in_turn(
            lambda *tensors: _Evaluation.apply(frame, *tensors), [*call.inputs, *call.indices], len(call.output_rows)
        )
    return _Evaluation.apply(frame, *call.inputs, *call.indices)


def _call_op(route: Route, name: str, call: Call) -> Sequence[Tensor]:
    if route.backend == "triton":
        return evaluate_triton(name, call, route.row_indices, route.layer)
    return cpp_polynomial(name, *call)


class _CallFrame:
    """A call without its tensors. Not a tuple, which torch.func would take apart."""

    def __init__(self, route: Route, name: str, call: Call) -> None:
        self.route, self.name, self.num_inputs = route, name, len(call.inputs)
        self.addressing, self.rows, self.output_rows = call.addressing, call.rows, call.output_rows

    def call(self, tensors: Sequence[Tensor]) -> Call:
        inputs, indices = list(tensors[: self.num_inputs]), list(tensors[self.num_inputs :])
        return Call(self.addressing, inputs, indices, self.rows, self.output_rows)


def _gradients(ctx: Any, needed: Sequence[bool], cotangents: Sequence[Tensor | None], run: Evaluate) -> list[Any]:
    """One kernel for the gradients of all `needed` inputs."""
    frame, call = ctx.frame, ctx.frame.call(ctx.saved_tensors)
    links = [(i, j) for i, j in lookup(frame.name).dependencies if needed[i] and cotangents[j] is not None]
    wanted, given = sorted({i for i, _ in links}), sorted({j for _, j in links})
    for row_index in frame.route.row_indices.values():
        row_index.current = False
    gradients: list[Tensor | None] = [None] * frame.num_inputs
    if wanted:
        reads, writes = call.addressing[: frame.num_inputs], call.addressing[frame.num_inputs :]
        backward = Call(
            [*reads, *(writes[j] for j in given), *(reads[i] for i in wanted)],
            [*call.inputs, *(cotangents[j] for j in given)],  # type: ignore[list-item]
            call.indices,
            call.rows,
            [call.inputs[i].shape[0] for i in wanted],
        )
        for i, gradient in zip(wanted, run(frame.route, backward_name(frame.name, wanted, given), backward)):
            gradients[i] = gradient
    return gradients


class _Evaluation(torch.autograd.Function):
    @staticmethod
    def forward(frame: _CallFrame, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(_call_op(frame.route, frame.name, frame.call(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.frame, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = _gradients(ctx, ctx.needs_input_grad[1:], cotangents, evaluate)
        return None, *gradients, *[None] * (len(ctx.needs_input_grad) - 1 - len(gradients))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        frame, call = ctx.frame, ctx.frame.call(ctx.saved_tensors)
        given = {i: tangent for i, tangent in enumerate(tangents[: frame.num_inputs]) if tangent is not None}
        reads, writes = call.addressing[: frame.num_inputs], call.addressing[frame.num_inputs :]
        varied = call._replace(
            addressing=[*reads, *(reads[i] for i in given), *writes], inputs=[*call.inputs, *given.values()]
        )
        return tuple(evaluate(frame.route, tangent_name(frame.name, list(given)), varied))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], frame: _CallFrame, *tensors: Tensor) -> tuple[Any, Any]:
        copies = info.batch_size
        stacked = [x.expand(copies, *x.shape) if d is None else x.movedim(d, 0) for x, d in zip(tensors, in_dims[1:])]
        outputs = evaluate(Route(frame.route.backend), frame.name, _side_by_side(frame.call(stacked), copies))
        unfolded = tuple(y.unflatten(0, (copies, rows)) for y, rows in zip(outputs, frame.output_rows))
        return unfolded, (0,) * len(unfolded)


def _side_by_side(stacked: Call, copies: int) -> Call:
    """One call that does the work of `copies` calls, whose tensors are stacked along a first axis."""
    copy = torch.arange(copies, device=stacked.inputs[0].device)[:, None]
    bounds = [*(x.shape[1] for x in stacked.inputs), *stacked.output_rows]
    addressing: list[int] = []
    indices: list[Tensor] = []
    renumbered = {PER_ROW: PER_ROW}
    for k, bound in zip(stacked.addressing, bounds):
        if k not in renumbered:  # operands that share an index have the same number of rows
            index = torch.zeros_like(copy).expand(copies, stacked.rows) if k == SHARED else stacked.indices[k]
            renumbered[k] = len(indices)
            # A bad entry has to stay bad, not land in the next copy.
            indices.append(torch.where((index >= 0) & (index < bound), index + copy * bound, -1).flatten())
        addressing.append(renumbered[k])
    inputs = [x.flatten(0, 1) for x in stacked.inputs]
    return Call(addressing, inputs, indices, copies * stacked.rows, [copies * n for n in stacked.output_rows])


def _register_autograd(op: Any, backend: str) -> None:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        name, call = inputs[0], Call(*inputs[1:6])
        ctx.frame = _CallFrame(Route(backend), name, call)
        ctx.save_for_backward(*call.inputs, *call.indices)

    def backward(ctx: Any, cotangents: list[Tensor | None]) -> tuple[Any, ...]:
        gradients = _gradients(ctx, ctx.needs_input_grad[2], cotangents, _call_op)
        nothing = [[None] * len(needs) if isinstance(needs, list) else None for needs in ctx.needs_input_grad]
        return *nothing[:2], gradients, *nothing[3:]

    op.register_autograd(backward, setup_context=setup_context)


_register_autograd(cpp_polynomial, "cpp")
_register_autograd(triton_polynomial, "triton")
