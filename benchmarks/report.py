"""Benchmark rows as a table and a plot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmarks.contest import Row

HEADER = (
    "| case | atoms | contender | µs per atom (least to most) | times e3nn | peak MB | of ceiling | error |\n"
    "|---|--:|---|--:|--:|--:|--:|--:|"
)


def table_lines(rows: Sequence[Row]) -> str:
    """For the contenders of one case."""
    e3nn = next((row.get("seconds") for row in rows if row["contender"] == "e3nn"), None)
    lines = []
    for row in rows:
        cells = [f"absent: {row['absent']}" if "absent" in row else f"failed: {row.get('failed')}", *[""] * 4]
        if "seconds" in row:
            median, least, most = (1e6 * seconds / row["atoms"] for seconds in (row["seconds"], *row["spread"]))
            cells = [
                f"{median:,.1f} ({least:,.1f} to {most:,.1f})",
                f"{e3nn / row['seconds']:.1f}" if e3nn else "",
                f"{row['peak_bytes'] / 1e6:,.0f}" if row["peak_bytes"] > 1e6 else "",
                f"{row['share_of_ceiling']:.0%}" if "share_of_ceiling" in row else "",
                f"{row['error']:.0e}",
            ]
        lines.append("| " + " | ".join([row["case"], str(row["atoms"]), row["contender"], *cells]) + " |")
    return "\n".join(lines)


def plot(rows: Sequence[Row], machine: str, path: Path) -> None:
    """Models against system size, and layers as bars."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if "seconds" in row:
            panels[row["case"] if row["part"] == "models" else "layers"][row["contender"]].append(row)
    colours = {name: f"C{i}" for i, name in enumerate(dict.fromkeys(row["contender"] for row in rows))}
    figure = Figure(figsize=(5.5 * max(len(panels), 1), 4.2), layout="constrained")
    figure.suptitle(machine)
    for i, (title, contenders) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), i + 1, title=title, yscale="log", ylabel="µs per atom")
        cases = list(dict.fromkeys(row["case"] for own in contenders.values() for row in own))
        for k, (name, own) in enumerate(contenders.items()):
            times = [1e6 * row["seconds"] / row["atoms"] for row in own]
            if title == "layers":
                places = [cases.index(row["case"]) + 0.8 * (k + 0.5) / len(contenders) - 0.4 for row in own]
                axes.bar(places, times, 0.8 / len(contenders), label=name, color=colours[name])
                axes.set_xticks(range(len(cases)), [case.replace(" ", "\n") for case in cases], fontsize=7)
            else:
                axes.plot([row["atoms"] for row in own], times, "o-", label=name, color=colours[name])
                axes.set(xscale="log", xlabel="atoms")
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    figure.savefig(path, dpi=90)
