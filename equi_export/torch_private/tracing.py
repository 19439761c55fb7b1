"""What tracing and reading a graph need of torch's private and experimental names."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

# The classes of ATen's ops and their schemas have no public name.
from torch._ops import OpOverload, OpOverloadPacket

# `torch.export` cannot trace `autograd.grad`, and `make_fx` can. It needs fake tensors with sizes of our choosing.
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    statically_known_true,
)

Op = OpOverload | OpOverloadPacket
# TorchScript freezes sizes, and only a call of one of these shows that a model uses it.
SCRIPT_CALLABLES = (torch._C.ScriptFunction, torch._C.ScriptMethod)


def before_each_call(kind: type, name: str, action: Callable[..., object]) -> AbstractContextManager[Any]:
    """Within the block, `action` gets the arguments of each call of a method. torch has no hooks where this is used."""
    method = inspect.getattr_static(kind, name)

    def act_and_call(instance: Any, *args: Any, **kwargs: Any) -> Any:
        action(instance, *args)
        return method.__get__(instance)(*args, **kwargs)

    return mock.patch.object(kind, name, act_and_call)


def new_size(environment: ShapeEnv, hint: int) -> Any:
    """Return a symbolic size that is traced as `hint`. torch wants each to name a source."""
    from torch._dynamo.source import ConstantSource

    source = ConstantSource(f"size_{len(environment.var_to_range)}")
    symbol = environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
    return environment.create_symintnode(symbol, hint=hint, source=source)


def written_alike(first: Any, second: Any) -> bool:
    """Whether two sizes, or two shapes, are the same formula. Comparing them with `==` would add a guard."""
    return str(first) == str(second)


def is_known(environment: ShapeEnv, condition: Any) -> bool:
    """Whether the tracer takes `condition` to be true without a guard. Any public way to ask would add one."""
    return bool(environment._maybe_evaluate_static(condition))


def holds_over_ranges(condition: Any, ranges: Mapping[Any, tuple[int, int | None]]) -> bool:
    """Whether torch's interval arithmetic shows `condition` for all integers in `ranges`. None is no upper end."""
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    given = {symbol: ValueRanges(low, int_oo if high is None else high) for symbol, (low, high) in ranges.items()}
    try:
        return bool(bound_sympy(condition, given).lower)
    except (KeyError, AttributeError, NotImplementedError):  # it has no rule for some function in the condition
        return False


def first_symbol(size: Any) -> Any:
    """Return the symbol that a size began as, which guards still name after the size has been fixed."""
    return size.node._expr


def evaluate_size(expression: Any, sizes: Mapping[Any, Any]) -> Any:
    """Compute a formula on symbolic sizes so that a tracer records it."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return int(expression) if expression.is_number else sympy_interp(PythonReferenceAnalysis, dict(sizes), expression)


def overloads_of(op: Op) -> list[OpOverload]:
    return [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]


def schema_of(op: Any) -> Any:
    """Return the names and types of an op's parameters."""
    return op._schema
