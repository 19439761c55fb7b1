"""Running a list of passes."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from torch import fx

from equi_export.compiler.graph import EnergyGraph
from equi_export.compiler.log import Log
from equi_export.package.manifest import Manifest

Graph = TypeVar("Graph", fx.GraphModule, EnergyGraph)
# A pass changes its graph in place, and returns what the manifest should say of that, if anything.
Pass = Callable[[Graph], Manifest | None]


def run_passes(passes: Iterable[Pass[Graph]], graph: Graph, log: Log) -> Manifest:
    """Return the facts of all passes. The graph is dumped before the first, and after each under the pass's name."""
    facts: Manifest = {}
    _dump(graph, "start", log)
    for rewrite in passes:
        facts |= rewrite(graph) or {}
        _dump(graph, getattr(rewrite, "func", rewrite).__name__, log)  # a partial has its name in `func`
    return facts


def _dump(graph: Graph, name: str, log: Log) -> None:
    if log.folder:
        module = graph.module if isinstance(graph, EnergyGraph) else graph
        log.dump(f"{name}.py", module.graph.python_code("self").src)
