"""Reads the text of Triton's IR (TTIR), which has one operation on each line."""

import dataclasses
import re

import numpy as np

_LOCATION = re.compile(r" loc\((?:[^()]|\([^()]*\))*\)")
_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_OPERATION = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_TYPE = re.compile(r"(?:tensor<((?:\d+x)+)|(?<![\w%]))(!tt\.ptr<)?([if]\d+)\b")
_DTYPES = {"i1": bool, **{f"i{n}": f"int{n}" for n in (8, 16, 32, 64)}, **{f"f{n}": f"float{n}" for n in (16, 32, 64)}}


@dataclasses.dataclass
class Type:
    shape: tuple
    is_pointer: bool
    element: np.dtype  # of a pointer: what it points to

    @property
    def dtype(self):
        return np.dtype("int64") if self.is_pointer else self.element


@dataclasses.dataclass(eq=False)
class Region:
    parameters: list
    operations: list


@dataclasses.dataclass(eq=False)
class Operation:
    name: str
    results: list
    operands: list
    text: str  # all that follows the name
    types: list  # those that end the line; the last is usually the result's
    regions: list
    line: int = 0  # of the kernel's source; for an inlined function, that of its call

    def attribute(self, name):
        return re.search(rf'\b{name} = "?(\w+)', self.text)[1]


@dataclasses.dataclass
class Function:
    name: str
    types: list  # of the parameters
    alignments: list  # that the compiler was promised for each
    body: Region

    def operations(self, region=None):
        for operation in (region or self.body).operations:
            yield operation
            for inner in operation.regions:
                yield from self.operations(inner)


def _types(text):
    return [
        Type(tuple(map(int, shape.split("x")[:-1])), bool(pointer), np.dtype(_DTYPES[element]))
        for shape, pointer, element in _TYPE.findall(text)
    ]


def _results(text):
    """`%a:2` stands for `%a#0` and `%a#1`."""
    found = re.findall(r"(%[\w.$-]+)(?::(\d+))?", text or "")
    return [one for name, count in found for one in ([f"{name}#{i}" for i in range(int(count))] if count else [name])]


def _operation(line):
    results, name, text = _OPERATION.match(line).groups()
    operands = _VALUE.findall(text.partition('"')[0])
    operation = Operation(name, _results(results), operands, text, _types(text.rpartition(" : ")[2]), [])
    if line.endswith("{"):
        # A loop names its own variables among its operands, each before an equals sign.
        parameters = re.findall(rf"({_VALUE.pattern}) = ", text)
        operation.operands = [operand for operand in operands if operand not in parameters]
        operation.regions.append(Region(parameters, []))
    return operation


def _source_line(line, locations):
    """A location names a place, or refers to others. The last of those is the outermost."""
    while found := re.findall(r"#loc\d*", line):
        line = locations[found[-1]]
    return int((re.findall(r'":(\d+):\d+', line) or [0])[0])


def parse(text):
    locations = dict(re.findall(r"(?m)^(#loc\d*) = (.*)", text))
    located = [line for line in text.splitlines() if line.strip() and not line.startswith("#loc")]
    _, header, *lines = (_LOCATION.sub("", line).strip() for line in located)
    parameters = re.findall(r"(%[\w.$-]+): (\S+?)(?: \{(.*?)\})?[,)]", header)
    body = Region([name for name, _, _ in parameters], [])
    enclosing = [Operation("tt.func", [], [], header, [], [body])]
    for line, with_location in zip(lines[:-2], located[2:]):
        regions = enclosing[-1].regions
        if line.startswith("^"):
            regions[-1].parameters = _VALUE.findall(line)
        elif line in ("} do {", "} else {"):
            regions.append(Region([], []))
        elif line.startswith("}"):
            enclosing.pop()
        else:
            regions[-1].operations.append(operation := _operation(line))
            operation.line = _source_line(with_location, locations)
            enclosing += [operation] * bool(operation.regions)
    alignments = [int((re.findall(r"divisibility = (\d+)", attributes) or [1])[0]) for _, _, attributes in parameters]
    return Function(re.search(r"@(\w+)", header)[1], [_types(kind)[0] for _, kind, _ in parameters], alignments, body)
