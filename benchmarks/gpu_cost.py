"""What each kernel of a CUDA package costs, counted without a GPU: python -m benchmarks.gpu_cost [--json FILE]

It exports the tabulated OMAT-0 shape in float32 for an H100, or takes a package that was built on the simulated GPU.
That GPU says how often each loop runs, and the package's own cubins say how many instructions are in it. The package
runs on four graphs, whose differences give the cost of an edge, of an edge in the skin, and of an atom.

These are counts, and not times. LibTorch's sorts are not in them.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from tests import simulated_gpu

# Multiples of every block of atoms or edges, so that no program is partly idle.
_ATOMS, _EDGES = 192, 3072
_GRAPHS = {"edge": (_ATOMS, 2 * _EDGES, 0), "skin_edge": (_ATOMS, _EDGES, _EDGES), "atom": (2 * _ATOMS, _EDGES, 0)}
_COUNTS = ("instructions", "bytes", "table_bytes")


def warps_an_sm(registers: int, warps: int, shared_bytes: int) -> int:
    """Of an H100. Each quarter of a multiprocessor has 16,384 registers, which it hands out in lots of 256."""
    by_registers = 4 * (16384 // (-(-registers // 8) * 256))
    return warps * min(min(by_registers, 64) // warps, 32, (228 << 10) // (shared_bytes + 1024))


def _runs_by_line(kernel: Any, tally: Counter[Any]) -> dict[int, list[int]]:
    """For each line of the source: how many programs reach it, and how often each loop around it runs in all."""
    found: dict[int, list[int]] = {}

    def walk(region: Any, runs: list[int]) -> None:
        for op in region.operations:
            inside = runs
            if op.name in ("scf.for", "scf.while"):
                inside = [*runs, tally[op.regions[-1]]]
            found[op.line] = max(found.get(op.line, []), inside, key=len)
            for inner in op.regions if op.name.startswith("scf") else ():
                walk(inner, [*runs[:-1], tally[inner]] if op.name == "scf.if" else inside)

    walk(kernel.body, [tally[kernel.body]])
    return found


def instructions_of(kernel: Any, blocks: Sequence[Any], tally: Counter[Any]) -> int:
    """The instructions that all warps of a launch issue.

    The compiler moves some instructions out of their loops, so a block runs as often as most of its lines say.
    A rare path, such as that of a sine's large angle, counts as if it were always taken.
    """
    by_line, total = _runs_by_line(kernel, tally), 0
    # The compiler may add an unrolled copy of a short loop, which has the same loads and stores. The plain one counts.
    plain = {}
    for block in sorted(blocks, key=lambda block: -len(block.instructions)):
        accesses = frozenset(line for op, line in block.instructions if op in ("LDG", "STG"))
        plain[(block.depth, accesses) if block.is_loop and accesses else id(block)] = block
    for block in plain.values():
        known = [by_line[line] for _, line in block.instructions if line in by_line]
        deepest = min(block.depth, max(map(len, known), default=1) - 1)
        votes = [runs[deepest] for runs in known if len(runs) > deepest]
        total += len(block.instructions) * statistics.mode(votes or [tally[kernel.body]])
    return total * kernel.warps


def _counts_of(kernel: Any, blocks: Sequence[Any], tally: Counter[Any]) -> Counter[str]:
    tables = {name for name in kernel.body.parameters if name.startswith("%table")}
    counts = Counter(instructions=instructions_of(kernel, blocks, tally))
    for op in kernel.operations():
        if op.name == "tt.load":
            counts.update(bytes=tally[op], table_bytes=tally[op] * (op.operands[0] in tables))
        is_address = op.name != "tt.load" and tables.intersection(op.operands)
        tables = tables.union(op.results) if is_address else tables.difference(op.results)  # branches reuse names
    return counts


def _graph(manifest: Any, atoms: int, edges: int, skin_edges: int) -> list[Any]:
    import torch

    generator, count = torch.Generator().manual_seed(0), edges + skin_edges
    elements = torch.tensor(manifest["elements"][-3:])
    ends = torch.stack([torch.arange(count) % atoms, torch.randint(atoms, (count,), generator=generator)])
    shares = torch.cat([torch.linspace(0.4, 0.99, edges), torch.full((skin_edges,), 1.1)])[:, None]
    vectors = torch.nn.functional.normalize(torch.randn(count, 3, generator=generator)) * shares * manifest["cutoff"]
    numbers, dtype = elements[torch.arange(atoms) * len(elements) // atoms], getattr(torch, manifest["dtype"])
    extras = [torch.full((atoms,), one["default"] or 0, dtype=dtype) for one in manifest["extra_inputs"]]
    return [x.cuda() for x in (numbers, ends, vectors.to(dtype), torch.ones(atoms, dtype=torch.bool), *extras)]


def _tallies(package: Any, sizes: tuple[int, int, int]) -> list[tuple[Any, Counter[Any]]]:
    """Return each launch of one call, with what the simulated GPU did in it."""
    from tests.simulated_gpu import evaluator

    launches, run = [], evaluator.run

    def counted(kernel: Any, *arguments: Any) -> None:
        with mock.patch.object(evaluator, "tally", Counter()) as tally:
            run(kernel, *arguments)
        launches.append((kernel, tally))

    with mock.patch.object(evaluator, "run", counted):
        package(*_graph(package.manifest, *sizes))
    return launches


def cost_of(package: Any, channels: int) -> dict[str, Any]:
    """`instructions_per_edge` is for 32 of the model's `channels`. All other counts are for the whole model."""
    from tests.simulated_gpu import sass

    base = _tallies(package, (_ATOMS, _EDGES, 0))
    larger = {unit: _tallies(package, sizes) for unit, sizes in _GRAPHS.items()}
    rows = []
    for i, (kernel, tally) in enumerate(base):
        blocks, usage = sass.blocks_of(kernel.cubin), sass.usage_of(kernel.cubin)
        fitting = warps_an_sm(usage["registers"], kernel.warps, kernel.shared_bytes)
        row, before = {"kernel": kernel.name, **usage, "warps_an_sm": fitting}, _counts_of(kernel, blocks, tally)
        row["tensor_cores"] = any(op.endswith("MMA") for block in blocks for op, _ in block.instructions)
        for unit, launches in larger.items():
            after, added = _counts_of(kernel, blocks, launches[i][1]), _ATOMS if unit == "atom" else _EDGES
            row[unit] = {name: (after[name] - before[name]) / added for name in _COUNTS}
        rows.append(row)

    def total(unit: str, name: str) -> float:
        return sum(row[unit][name] for row in rows)

    return {
        "instructions_per_edge": round(total("edge", "instructions") * 32 / channels),
        "instructions_per_skin_edge": round(total("skin_edge", "instructions") * 32 / channels),
        "instructions_per_atom": round(total("atom", "instructions") * 32 / channels),
        "table_bytes_per_edge": round(total("edge", "table_bytes")),
        "spilled_bytes": sum(row["spilled_bytes"] for row in rows),
        "kernels": rows,
    }


def _as_table(cost: dict[str, Any]) -> str:
    titles = ("registers", "spilled", "warps/SM", "instr/edge", "instr/skin", "instr/atom", "B/edge", "B/atom")
    lines = [f"{'kernel':46}" + "".join(f"{title:>11}" for title in titles)]
    for row in cost["kernels"]:
        numbers = [row["registers"], row["spilled_bytes"], row["warps_an_sm"]]
        numbers += [row[unit]["instructions"] for unit in _GRAPHS] + [row[unit]["bytes"] for unit in ("edge", "atom")]
        lines.append(f"{row['kernel'][:45]:46}" + "".join(f"{round(number):11,}" for number in numbers))
    return "\n".join([*lines, "", *(f"{name}: {value:,}" for name, value in cost.items() if name != "kernels")])


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_cost", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--package", type=Path, help="a potential's, in the place of the OMAT-0 shape")
    parser.add_argument("--channels", type=int, default=128, help="of that potential")
    options = parser.parse_args(argv)
    if not simulated_gpu.is_active():
        script = Path(__file__).parents[1] / "scripts/simulated-gpu.sh"
        paths = [f"--{name}={path.absolute()}" for name, path in vars(options).items() if isinstance(path, Path)]
        os.execv(script, [script, "mace", "-m", "benchmarks.gpu_cost", f"--channels={options.channels}", *paths])

    import torch

    import equi_export
    from tests.workloads import mace_of_shape

    if options.package:
        package = equi_export.load(options.package)
    else:
        settings = {"device": "cuda", "dtype": torch.float32, "tabulate": True, "elements": ["O", "Ti", "Sr"]}
        package = equi_export.export(mace_of_shape("mpa0", "medium"), **settings)
    cost = cost_of(package, options.channels)
    print(_as_table(cost))
    if options.json:
        options.json.write_text(json.dumps(cost, indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
