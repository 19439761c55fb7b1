"""Runs a Triton kernel's IR with NumPy, on the simulated GPU's memory.

Triton's own interpreter runs one program at a time, and takes about a second for an edge of a MACE. Here a value
has a first axis for many programs, which go through the kernel together. Where their paths part, a mask says which
are active. Integers have the widths that the compiler gave them, so an offset overflows here if it would on a GPU.
"""

import ctypes
import itertools
import math
import re

import numpy as np
import scipy.special

from tests.simulated_gpu import runtime

_PROGRAMS_AT_A_TIME = 1024
most_trips = math.inf  # of a while loop
tally = None  # if it is a Counter, it gets how often programs enter each region, and the bytes that each load reads


def _unsigned(x):
    return x if x.dtype == bool else x.view(f"u{x.itemsize}")


def _of_unsigned(function):
    return lambda a, b: function(_unsigned(a), _unsigned(b)).view(a.dtype)


def _remainder(a, b):
    return np.fmod(a, np.where(b == -1, 1, b).astype(b.dtype))


_ELEMENTWISE = {
    **dict.fromkeys(("addf", "addi"), np.add),
    **dict.fromkeys(("subf", "subi"), np.subtract),
    **dict.fromkeys(("mulf", "muli"), np.multiply),
    **dict.fromkeys(("divf", "precise_divf"), np.divide),
    **dict.fromkeys(("maximumf", "maxsi"), np.maximum),
    **dict.fromkeys(("minimumf", "minsi"), np.minimum),
    **dict.fromkeys(("absf", "absi"), np.abs),
    "divsi": lambda a, b: (a - _remainder(a, b)) // b,
    "remsi": _remainder,
    "remf": np.fmod,
    "divui": _of_unsigned(np.floor_divide),
    "remui": _of_unsigned(np.remainder),
    "shrui": _of_unsigned(np.right_shift),
    "shrsi": np.right_shift,
    "shli": np.left_shift,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "negf": np.negative,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "precise_sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda a, b, c: a * b + c,
    "pow": np.power,
    "erf": scipy.special.erf,
    "nearbyint": np.rint,
    "finite": np.isfinite,
    **{name: getattr(np, name) for name in "exp exp2 expm1 log log2 log1p sqrt sin cos tan tanh".split()},  # noqa: SIM905
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "isnan", "isinf", "signbit", "fabs", "fmod")},
}
_CONVERSIONS = {"extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "ptr_to_int", "int_to_ptr"}
_RELATIONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_RELATIONS |= {"gt": np.greater, "ge": np.greater_equal}
_ATOMICS = {"fadd": np.add, "add": np.add, "max": np.maximum, "min": np.minimum, "or": np.bitwise_or}


def run(function, grid, arguments):
    """`arguments` has a number or an address for each of the function's parameters."""
    for value, alignment in zip(arguments, function.alignments, strict=True):
        if alignment > 1 and value % alignment:
            raise RuntimeError(f"{function.name} was compiled for a multiple of {alignment}, and is given {value}")
    values = [np.array([value], kind.dtype) for value, kind in zip(arguments, function.types)]
    programs = np.indices(grid, dtype=np.int32).reshape(3, -1)
    with np.errstate(all="ignore"):
        for first in range(0, programs.shape[1], _PROGRAMS_AT_A_TIME):
            _Programs(function.name, grid, programs[:, first : first + _PROGRAMS_AT_A_TIME]).run(function.body, values)


def _with_rank(x, rank):
    """A scalar of each program, shaped to broadcast over its tensors."""
    return x.reshape(x.shape + (1,) * (rank - x.ndim))


def _chosen(condition, first, second):
    return np.where(_with_rank(condition, first.ndim), first, second)


class _Programs:
    """Each method that is named after an operation evaluates it, and returns its result or a list of them."""

    def __init__(self, name, grid, ids):
        self.name, self.grid, self.ids = name, grid, ids
        self.active = np.ones(ids.shape[1], dtype=bool)
        self.values = {}

    def run(self, region, arguments=(), active=None):
        """Returns the operands of the region's terminator."""
        outer, self.active = self.active, self.active if active is None else active
        self.values.update(zip(region.parameters, arguments))
        if tally is not None:
            tally[region] += int(self.active.sum())
        results = []
        for op in region.operations:
            results = self._evaluate(op, [self.values[name] for name in op.operands])
            self.values.update(zip(op.results, results if isinstance(results, list) else [results]))
        self.active = outer
        return results

    def _evaluate(self, op, operands):
        name = op.name.rpartition(".")[2]
        if name in _ELEMENTWISE:
            return _ELEMENTWISE[name](*operands)
        if name in _CONVERSIONS:
            negate = operands[0].dtype == bool and name in ("extsi", "sitofp")  # a set sign bit is -1
            return -operands[0].astype(op.types[-1].dtype) if negate else operands[0].astype(op.types[-1].dtype)
        if name in ("yield", "condition", "return", "barrier"):
            return operands
        if not hasattr(self, f"op_{name}"):
            raise NotImplementedError(f"the simulated GPU lacks {op.name}, which {self.name} uses")
        return getattr(self, f"op_{name}")(op, *operands)

    def op_constant(self, op):
        text = re.search(r"[\w.+-]+", op.text.replace("dense", ""))[0]
        if not op.types:
            return np.array([text == "true"])
        kind = op.types[-1]
        if text.startswith("0x"):
            value = np.array(int(text, 16), f"u{kind.dtype.itemsize}").view(kind.dtype)
        else:
            value = text == "true" if kind.dtype == bool else kind.dtype.type(text)
        return np.broadcast_to(value, (1, *kind.shape))

    def op_poison(self, op):
        return np.full((1, *op.types[-1].shape), -1, op.types[-1].dtype)

    def op_get_program_id(self, op):
        return self.ids["xyz".index(op.text.split()[0])]

    def op_get_num_programs(self, op):
        return np.array([self.grid["xyz".index(op.text.split()[0])]], np.int32)

    def op_make_range(self, op):
        return np.arange(int(op.attribute("start")), int(op.attribute("end")), dtype=np.int32)[None]

    def op_broadcast(self, op, x):
        shape = op.types[-1].shape
        return np.broadcast_to(_with_rank(x, 1 + len(shape)), (len(x), *shape))

    op_splat = op_broadcast

    def op_reshape(self, op, x):
        return x.reshape(len(x), *op.types[-1].shape)

    op_expand_dims = op_reshape

    def op_split(self, op, x):
        return [x[..., 0], x[..., 1]]

    def op_gather(self, op, x, places):
        return np.take_along_axis(x, places, 1 + int(op.attribute("axis")))

    def op_trans(self, op, x):
        return x.transpose(0, *(1 + int(axis) for axis in re.search(r"i32: (.*?)>", op.text)[1].split(",")))

    def op_extui(self, op, x):
        return _unsigned(x).astype(op.types[-1].dtype)

    op_uitofp = op_extui

    def op_bitcast(self, op, x):
        return x.view(op.types[-1].dtype)

    def op_select(self, op, condition, first, second):
        return _chosen(condition, first, second)

    def op_cmpi(self, op, a, b):
        predicate = op.text.split(",")[0].strip()
        return _RELATIONS[predicate[-2:]](*(map(_unsigned, (a, b)) if predicate[0] == "u" else (a, b)))

    def op_cmpf(self, op, a, b):
        predicate, unordered = op.text.split(",")[0].strip(), np.isnan(a) | np.isnan(b)
        holds = _RELATIONS[predicate[1:]](a, b)
        return holds | unordered if predicate[0] == "u" else holds & ~unordered

    def op_extern_elementwise(self, op, *operands):
        name = op.attribute("symbol").removeprefix("__nv_").removeprefix("isfinite")
        function = _ELEMENTWISE.get(name) or _ELEMENTWISE[name[:-1]]  # a last letter f or d names the type
        return function(*operands).astype(op.types[-1].dtype)

    def op_dot(self, op, a, b, total):
        if "tf32" in op.text:
            a, b = ((x.view(np.int32) & -(1 << 13)).view(np.float32) for x in (a, b))
        return total + a @ b

    def op_reduce(self, op, *operands):
        values = [np.moveaxis(x, 1 + int(op.attribute("axis")), -1) for x in np.broadcast_arrays(*operands)]
        while values[0].shape[-1] > 1:
            values = self.run(op.regions[0], [x[..., start::2] for start in (0, 1) for x in values])
        return [x[..., 0] for x in values]

    def op_addptr(self, op, pointers, offsets):
        return pointers + offsets.astype(np.int64) * op.types[0].element.itemsize

    def _memory(self, dtype, pointers, mask):
        """Which lanes take part, an array over the memory that they reach, and each one's place in it."""
        live = _with_rank(self.active, pointers.ndim) & mask
        live, pointers = np.broadcast_arrays(live, pointers)
        addresses = pointers[live]
        if not len(addresses):
            return live, np.zeros(0, dtype), addresses
        begin, end = int(addresses.min()), int(addresses.max()) + dtype.itemsize
        if not runtime.load().is_allocated(begin, end):
            raise RuntimeError(f"CUDA error: {self.name} made an illegal memory access")
        memory = np.frombuffer((ctypes.c_char * (end - begin)).from_address(begin), dtype)
        return live, memory, (addresses - begin) // dtype.itemsize

    def op_load(self, op, pointers, mask=True, other=None):
        dtype = op.types[0].element
        live, memory, places = self._memory(dtype, pointers, mask)
        values = np.full(live.shape, np.nan if dtype.kind == "f" else -1, dtype)
        if other is not None:
            values[...] = other
        values[live] = memory[places]
        if tally is not None and len(places):  # threads of a program share a read of one address, as in the first
            of_first = places[: live[np.unravel_index(live.argmax(), live.shape)[0]].sum()]
            tally[op] += dtype.itemsize * len(places) * len(np.unique(of_first)) // len(of_first)
        return values

    def op_store(self, op, pointers, values, mask=True):
        live, memory, places = self._memory(values.dtype, pointers, mask)
        memory[places] = np.broadcast_to(values, live.shape)[live]
        return []

    def op_atomic_rmw(self, op, pointers, values, mask=True):
        live, memory, places = self._memory(values.dtype, pointers, mask)
        _ATOMICS[op.text.split(",")[0].strip()].at(memory, places, np.broadcast_to(values, live.shape)[live])
        return []  # the old values depend on the order of the threads, so a kernel that uses them fails here

    def op_assert(self, op, condition):
        if (~condition & _with_rank(self.active, condition.ndim)).any():
            runtime.fail_assertion(re.search(r'"(.*)"', op.text)[1])
        return []

    def op_if(self, op, condition):
        sides = (self.active & condition, self.active & ~condition)
        results = [self.run(region, active=side) for region, side in zip(op.regions, sides) if op.results or side.any()]
        return [_chosen(condition, *pair) for pair in zip(*results)] if op.results else []

    def op_for(self, op, counter, end, step, *carried):
        while (going := self.active & (counter < end)).any():
            updated = self.run(op.regions[0], [counter, *carried], going)
            carried, counter = [_chosen(going, *pair) for pair in zip(updated, carried)], counter + step
        return list(carried)

    def op_while(self, op, *carried):
        going, results = self.active, None
        for trip in itertools.count():
            holds, *passed = self.run(op.regions[0], carried, going)
            results = passed if results is None else [_chosen(going, *pair) for pair in zip(passed, results)]
            if not (going := going & holds).any() or trip >= most_trips:
                return results
            carried = self.run(op.regions[1], results, going)
