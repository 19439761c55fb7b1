"""What a package cannot do, found while tracing and reported with the user's file and line."""

import contextlib
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import sympy
import torch

from equi_export.compiler.tracing.signature import Axis
from equi_export.package.errors import ExportError
from equi_export.torch_private.tracing import (
    SCRIPT_CALLABLES,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    before_each_call,
    is_known,
)

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), str(Path(contextlib.__file__)), "<")
_OWN_MODULES = {"torch", "equi_export", "sympy", *sys.stdlib_module_names}
_SCRIPT_REMEDY = "Call the Python function that it was scripted from, or set PYTORCH_JIT=0 before importing torch."
_NOT_0_OR_1 = {(sympy.Ne, (0,)), (sympy.Ne, (1,)), (sympy.Ge, (2,)), (sympy.Gt, (1,))}
# The methods of a symbolic number that compare it, each with the two answers that it can find.
_COMPARISONS = {
    **dict.fromkeys(("__eq__", "__ne__"), ("==", "!=")),
    **dict.fromkeys(("__lt__", "__ge__"), ("<", ">=")),
    **dict.fromkeys(("__gt__", "__le__"), (">", "<=")),
    **dict.fromkeys(("__sym_min__", "__sym_max__"), (">=", "<=")),
}
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


class Condition(NamedTuple):
    expression: sympy.Basic
    line: str  # of the user's code


def _user_line(frames: Iterable[traceback.FrameSummary]) -> str:
    own = [f"{frame.filename}:{frame.lineno}" for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    return own[-1] if own else "an unknown line"


def _is_users(frame: FrameType) -> bool:
    """Whether this is the model's code. What is typed at a prompt has no file, but it has a module."""
    is_generated = frame.f_code.co_filename.startswith("<") and frame.f_globals.get("__name__") != "__main__"
    return not is_generated and frame.f_globals.get("__name__", "").partition(".")[0] not in _OWN_MODULES


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        line = _user_line(traceback.extract_tb(error.__traceback__))
        if isinstance(error, GuardOnDataDependentSymNode):
            raise ExportError(
                f"the model branches on a tensor's value, or turns one into a Python number, at {line}. "
                "A package cannot do that: use torch.where, or torch.cond for whole branches."
            ) from error
        if "TorchScript" in str(error) and not isinstance(error, ExportError):
            raise ExportError(f"TorchScript code cannot be traced, at {line}. {_SCRIPT_REMEDY}") from error
        raise


class LocatingShapeEnv(ShapeEnv):
    """Remembers the line of the user's code behind each assumption about a size."""

    def __init__(self) -> None:
        # Duck shaping would tie together all sizes that happen to be equal in the example.
        super().__init__(duck_shape=False)
        self.lines: list[str] = []
        self.asked_by_user: set[int] = set()
        self.script_lines: set[str] = set()
        self._questions: dict[tuple[sympy.Expr, sympy.Expr, str], str] = {}

    def evaluate_expr(self, *args: Any, **kwargs: Any) -> Any:
        result = super().evaluate_expr(*args, **kwargs)
        if len(self.guards) > len(self.lines):
            frames = itertools.pairwise(frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            if any(frame.f_code.co_name == "__bool__" and _is_users(caller) for frame, caller in frames):
                self.asked_by_user.update(range(len(self.lines), len(self.guards)))
            self.lines += [_user_line(traceback.extract_stack())] * (len(self.guards) - len(self.lines))
        return result

    def is_routine(self, guard: int) -> bool:
        """torch asks of a derived size, such as that of x[1:], what it assumes of the others: that it is not 0 or 1."""
        condition = self.guards[guard].expr
        is_of_a_size = (type(condition), condition.args[-1:]) in _NOT_0_OR_1 and "Mod" not in str(condition)
        return is_of_a_size and guard not in self.asked_by_user

    def is_fixed_by_a_size_of_one(self, symbol: sympy.Symbol) -> bool:
        """torch fixes any size that is 1 in the example, such as that of ptr[1:] for a batch of one structure."""
        return any(
            guard.expr == sympy.Eq(symbol - 1, 1) and i not in self.asked_by_user for i, guard in enumerate(self.guards)
        )

    def unguarded_questions(self) -> Iterator[Condition]:
        """Yield the comparisons in the user's code that torch answered with no guard, each with its answer."""
        for (left, right, relation), line in self._questions.items():
            yield Condition(sympy.Rel(self.replace(left), self.replace(right), relation, evaluate=False), line)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note the two things in the user's code that the tracer keeps no record of."""
        with contextlib.ExitStack() as watches:
            for kind, (name, answers) in itertools.product(_SYMBOLIC, _COMPARISONS.items()):
                watches.enter_context(before_each_call(kind, name, functools.partial(self._note_question, answers)))
            for script in SCRIPT_CALLABLES:
                watches.enter_context(before_each_call(script, "__call__", self._note_script))
            with torch.jit.optimized_execution(False):  # its profiling runs would freeze every size
                yield

    def _note_question(self, answers: Sequence[str], first: Any, second: Any) -> None:
        """torch takes each size to be 2 or more, so it answers `n > 0` at once, with no guard."""
        frame: Any = sys._getframe(2)
        # bool(n) and torch.sym_max(n, 1) get here by way of some frames of torch's.
        while frame.f_code.co_filename == torch.__file__ or "torch_function" in frame.f_code.co_name:
            frame = frame.f_back
        if not _is_users(frame) or not isinstance(second, (int, float, *_SYMBOLIC)) or first.node.shape_env is not self:
            return
        left, right = (x.node.expr if isinstance(x, _SYMBOLIC) else sympy.sympify(x + 0) for x in (first, second))
        for relation in answers:
            if is_known(self, sympy.Rel(left, right, relation)):
                self._questions.setdefault((left, right, relation), f"{frame.f_code.co_filename}:{frame.f_lineno}")

    def _note_script(self, *_: Any) -> None:
        """Scripted functions are no modules, so only their calls give them away."""
        self.script_lines.add(_user_line(traceback.extract_stack()))


def check_frozen_axes(
    names: Iterable[str],
    axes: Sequence[dict[int, Axis]],
    symbols: Sequence[Sequence[Any]],
    environment: LocatingShapeEnv,
    runs_if_larger: Callable[[Sequence[tuple[int, int]]], bool],
) -> None:
    """Refuse a size that the model froze only while it was traced. A size that the weights fix is fine."""
    frozen = {
        (i, dim): size
        for i, own in enumerate(axes)
        for dim in own
        if isinstance(symbols[i][dim], sympy.Symbol) and (size := environment.replace(symbols[i][dim])).is_number
    }
    for (i, dim), size in frozen.items():
        if not axes[i][dim].required and environment.is_fixed_by_a_size_of_one(symbols[i][dim]):
            continue
        equal = [axis for axis in frozen if frozen[axis] == size]
        tries = dict.fromkeys([((i, dim),), tuple(axis for axis in equal if axis[1] == dim), tuple(equal)])
        if axes[i][dim].required or any(map(runs_if_larger, tries)):
            guards = [(g.expr, line) for g, line in zip(environment.guards, environment.lines)]
            fixing = (line for e, line in guards if e.has(size) and len(e.free_symbols) == 1 and e.is_Equality)
            line = next((line for e, line in guards if e == sympy.Eq(symbols[i][dim], size)), None)
            line = line or next(fixing, "an unknown line")
            cause = (
                f"TorchScript code does that. {_SCRIPT_REMEDY}"
                if line in environment.script_lines
                else "len(tensor), int(size) and loops over a size do that: use tensor.shape[0]. If the size is "
                "meant to be fixed, leave it out of `dynamic_shapes`."
            )
            raise ExportError(
                f"axis {dim} of {list(names)[i]} has to stay dynamic, but the model fixes it at {size}, "
                f"at {line}. {cause}"
            )
