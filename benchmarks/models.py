"""Whole MACE models in float32: energy, forces and stress."""

from __future__ import annotations

import copy
import functools
import itertools
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import equi_export
from benchmarks.contest import Absent, Contender, Row, contest, relative_error, require_cuet_kernels, require_package
from benchmarks.earlier_commit import compile_command, remote_step, settings_for
from benchmarks.stepping import ase_step
from tests.workloads import (
    benzene_and_ethanol,
    default_dtype,
    liquid_water,
    mace_calculator,
    mace_of_shape,
    melt,
    new_crystals,
    perovskite_of,
    with_idle_columns,
)

SYSTEMS = {"melt": melt, "water": liquid_water, "molecule": benzene_and_ethanol}
_STREAM_CRYSTALS = 16
_FORMS = {False: "", True: "tabulated", None: "default"}
_EXPORTED: set[Path] = set()


def _elements_for(family: str, tabulate: bool | None, atoms: Any) -> list[int] | None:
    """Tables that depend on the elements are made for those of the system, as earlier commits need."""
    numbers = [8, 22, 38] if atoms is None else sorted(set(atoms.numbers.tolist()))
    return numbers if tabulate and family in ("mpa0", "mh1", "omol") else None


def _package_path(options: Any, *words: Any) -> tuple[Path, bool]:
    """Return where a package goes, and whether it is still to be exported."""
    path = options.out / f"{'-'.join(map(str, filter(None, words)))}.pt2"
    is_missing = path not in _EXPORTED and not (options.reuse and path.exists())
    _EXPORTED.add(path)
    return path, is_missing


def package_file(
    options: Any, family: str, shape: str, tabulate: bool | None, model: Callable[[], Any], atoms: Any = None
) -> Path:
    """Return a package for `atoms`, or for SrTiO3."""
    elements = _elements_for(family, tabulate, atoms)
    path, is_missing = _package_path(options, family, shape, options.device.type, _FORMS[tabulate], *elements or ())
    if is_missing:
        equi_export.export(
            model(), path=path, device=options.device, dtype=torch.float32, tabulate=tabulate, elements=elements
        )
    return path


class Model:
    def __init__(self, family: str, shape: str, options: Any, is_idle: bool = False) -> None:
        self.family, self.shape, self.options, self.device = family, shape, options, options.device
        self.source = mace_of_shape(family, shape)
        if is_idle:
            self.source, self.shape = with_idle_columns(self.source), f"{shape}-idle"
        self.variant = functools.cache(self._variant)

    def _variant(self, library: str) -> Any:
        model = copy.deepcopy(self.source).float().to(self.device)
        with default_dtype(torch.float32):
            if library == "cuet":
                if self.device.type == "cuda":
                    require_cuet_kernels()
                from mace.cli.convert_e3nn_cueq import run

                return run(model, device=self.device.type).to(self.device)
            if library == "OpenEquivariance":
                require_package("openequivariance")
                from mace.cli.convert_e3nn_oeq import run

                return run(model, device=self.device.type).to(self.device)
        return model

    @functools.cached_property
    def compiled(self) -> Any:
        return mace_calculator(self.variant("e3nn"), compile_mode="default")

    @functools.cached_property
    def file(self) -> Path:
        torch.save(self.source, path := self.options.out / f"{self.family}-{self.shape}-float64.model")
        return path

    def symmetrix(self, atoms: Any) -> Any:
        require_package("symmetrix")
        if self.device.type != "cpu" or self.options.prebuilt_graph:
            raise Absent("it is compared on whole ASE steps on the CPU")
        from symmetrix import Symmetrix

        with default_dtype(torch.float32):
            return Symmetrix(str(self.file), species=sorted(set(atoms.numbers.tolist())), execution_profile="speed")

    def mace_step(self, library: str, atoms: Any) -> Any:
        if len(atoms) > self.options.peer_limit:
            raise Absent("skipped past --peer-limit")
        calculator = self.compiled if library == "e3nn compiled" else mace_calculator(self.variant(library))
        if not self.options.prebuilt_graph:
            return ase_step(atoms, calculator)
        batch, [model] = calculator._atoms_to_batch(atoms).to_dict(), calculator.models
        return lambda still=False: model(dict(batch), compute_stress=True, training=calculator.use_compile)["forces"]

    def package_step(self, tabulate: bool, atoms: Any) -> Any:
        from equi_export.ase import Calculator
        from equi_export.structures.evaluation import graph_of

        calculator = Calculator(
            package_file(self.options, self.family, self.shape, tabulate, lambda: self.source, atoms)
        )
        if not self.options.prebuilt_graph:
            return ase_step(atoms, calculator)
        inputs = [x.to(self.device) for x in graph_of(atoms, calculator.package).inputs]
        return lambda still=False: calculator.package(*inputs)["forces"]

    def earlier_step(self, commit: str, atoms: Any) -> Any:
        elements = _elements_for(self.family, True, atoms)
        path, is_missing = _package_path(self.options, self.family, self.shape, commit, *elements or ())
        if is_missing:
            chosen = ["--elements", ",".join(map(str, elements))] if elements else []
            command = compile_command(self.file, path, "--tabulate", "--dtype", "float32", "-q", *chosen)
            subprocess.run(command, check=True, **settings_for(commit))
        return remote_step(commit, path, atoms)

    def calculator_for_all_elements(self, tabulate: bool | None, dtype: torch.dtype = torch.float32) -> Any:
        from equi_export.ase import Calculator

        words = (self.family, self.shape, self.device.type, _FORMS[tabulate], dtype == torch.float64 and "float64")
        path, is_missing = _package_path(self.options, *words)
        if is_missing:
            equi_export.export(self.source, path=path, device=self.device, dtype=dtype, tabulate=tabulate)
        return Calculator(path)

    def stream_contender(self, tabulate: bool) -> Contender:
        """A step is one call for each of 16 small crystals, and no composition comes twice."""
        calculator, crystals = self.calculator_for_all_elements(tabulate), new_crystals()
        first = next(crystals)
        return Contender(
            lambda: [calculator.get_forces(atoms) for atoms in itertools.islice(crystals, _STREAM_CRYSTALS)],
            lambda: relative_error([calculator.get_forces(first)], [self.float64_forces(self.source, first)]),
        )

    def float64_forces(self, model: Any, atoms: Any) -> Any:
        with default_dtype(torch.float64):
            return mace_calculator(copy.deepcopy(model).to(self.device)).get_forces(atoms)

    def contenders(self, atoms: Any) -> dict[str, Callable[[], Contender]]:
        @functools.cache
        def expected() -> Any:
            """The float64 model's forces, or the exact package's for a system that the model has no memory for."""
            if len(atoms) > 1000:
                return self.package_step(False, atoms)(still=True)
            return self.float64_forces(self.source, atoms)

        def contender(build: Callable[..., Any], *arguments: Any) -> Contender:
            step = build(*arguments)
            return Contender(step, lambda: relative_error([step(still=True)], [expected()]))

        def for_all(*form: Any) -> Contender:
            return contender(ase_step, atoms, self.calculator_for_all_elements(*form))

        kinds: dict[str, Any] = {}
        if self.options.all_elements:
            kinds |= {"equi_export by default": [None], "equi_export tabulated, all elements": [True]}
        if self.options.float64:
            kinds |= {
                "equi_export by default, float64": [None, torch.float64],
                "equi_export, float64": [False, torch.float64],
            }

        libraries = ("e3nn", "e3nn compiled", "cuet", "OpenEquivariance")
        return {
            **{name: functools.partial(contender, self.mace_step, name, atoms) for name in libraries},
            "symmetrix-xl": lambda: contender(ase_step, atoms, self.symmetrix(atoms)),
            "equi_export": lambda: contender(self.package_step, False, atoms),
            "equi_export tabulated": lambda: contender(self.package_step, True, atoms),
            **{
                f"{commit} tabulated": functools.partial(contender, self.earlier_step, commit, atoms)
                for commit in self.options.commits
            },
            **{name: functools.partial(for_all, *form) for name, form in kinds.items()},
        }


def run_models(options: Any) -> Iterator[list[Row]]:
    for family, shape in itertools.product(options.families, options.shapes):
        model = Model(family, shape, options, options.idle)
        systems = [("SrTiO3", perovskite_of(count)) for count in options.atoms if "SrTiO3" in options.systems]
        for system, atoms in [*systems, *((name, SYSTEMS[name]()) for name in options.systems if name in SYSTEMS)]:
            case = {"part": "models", "case": f"{family} {model.shape}, {system}", "atoms": len(atoms)}
            builders = {name: build for name, build in model.contenders(atoms).items() if name not in options.without}
            yield contest(case, builders, options.device, options.rounds)
        if "stream" in options.systems:
            case = {
                "part": "models",
                "case": f"{family} {model.shape}, new compositions",
                "atoms": 10 * _STREAM_CRYSTALS,
            }
            kinds = {"equi_export": False, "equi_export tabulated, all elements": True}
            builders = {name: functools.partial(model.stream_contender, kind) for name, kind in kinds.items()}
            yield contest(case, builders, options.device, options.rounds)
