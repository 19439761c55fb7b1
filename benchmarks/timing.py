"""Clocks, peak memory, and the ceilings of the machine."""

from __future__ import annotations

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from tests.memory import resident_bytes

Step = Callable[[], Any]


def seconds(step: Step, device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        step()
        return time.perf_counter() - start
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    begin.record()
    step()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1e3


def interleaved_turns(
    steps: Mapping[Any, Step], device: torch.device, rounds: int, spell: float = 0.4
) -> dict[Any, list[float]]:
    """Each step takes its turn in every round, for `spell` seconds or one call, so noise hits all alike.

    A turn gives its mean, so that an occasional slow call, such as a rebuild of the neighbour list, counts.
    """
    samples: dict[Any, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            deadline = time.perf_counter() + spell
            turn = [seconds(step, device)]
            while time.perf_counter() < deadline:
                turn.append(seconds(step, device))
            samples[name].append(statistics.mean(turn))
    return samples


def interleaved_medians(*arguments: Any) -> dict[Any, float]:
    return {name: statistics.median(turns) for name, turns in interleaved_turns(*arguments).items()}


def machine_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return f"{model[1] if model else 'CPU'} ({vectors}), {threads} threads, torch {torch.__version__}"


def peak_bytes(step: Step, device: torch.device) -> int:
    """How far three calls raise the memory in use. On the CPU this is the resident size, so Linux only."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for _ in range(3):
            step()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    for _ in range(3):  # a package takes two to settle on the memory that it keeps
        step()
    return resident_bytes("VmHWM") - before


def ceilings(device: torch.device, side: int = 4096) -> dict[str, float]:
    """Measured float32 peaks: bytes a second of a large in-place update, and operations a second of FMAs."""
    stream = torch.ones(side * side * (16 if device.type == "cuda" else 4), device=device)
    square = torch.ones(side, side, device=device) if device.type == "cuda" else None
    multiply, operations = ((lambda: square @ square), 2 * side**3) if square is not None else _fma_loop()
    best = [min(seconds(step, device) for _ in range(7)) for step in (lambda: stream.mul_(1.0001), multiply)]
    return {"bytes_per_second": 2 * stream.nbytes / best[0], "flops": operations / best[1]}


def _fma_loop() -> tuple[Step, int]:
    """torch's own matrix product is well short of the peak on some CPUs, so it would flatter the kernels."""
    from concurrent.futures import ThreadPoolExecutor

    from equi_export.kernels.cpp.compiler import compile_library
    from equi_export.kernels.cpp.render import read_sources

    source = """
extern "C" long spin(long turns, float seed) {
  using V = equi_export::Lanes<float, 64>::Vector;
  V sums[12], factor = V{} + seed;
  for (int i = 0; i < 12; ++i) sums[i] = factor + float(i);
  for (long turn = 0; turn < turns; ++turn)
    _Pragma("GCC unroll 12") for (int i = 0; i < 12; ++i) sums[i] = sums[i] * factor + factor;
  for (int i = 1; i < 12; ++i) sums[0] += sums[i];
  equi_export::sum_each<float, 1>(sums);
  return sums[0][0] < 0 ? 0 : 2 * 12 * turns * (sizeof(V) / 4);
}"""
    spin = ctypes.CDLL(str(compile_library(read_sources("kernel.h", "lanes.h") + source))).spin
    spin.argtypes, spin.restype = [ctypes.c_long, ctypes.c_float], ctypes.c_long
    threads = torch.get_num_threads()

    def run() -> int:
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(lambda _: spin(20_000_000, 0.5), range(threads)))

    return run, run()
