"""A potential, exported under the one signature that all potentials share."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from equi_export.compiler.energy import energy_passes, trace_energy
from equi_export.compiler.graph import EnergyGraph
from equi_export.compiler.passes.runner import run_passes
from equi_export.compiler.radial.unfit import UnfitForTables
from equi_export.compiler.radial_form import RadialForm
from equi_export.compiler.source import placed
from equi_export.compiler.subject import Run, Subject
from equi_export.compiler.tracing.trace import Traced
from equi_export.compiler.verification.comparison import Disagreement
from equi_export.compiler.verification.potentials import verify_potential
from equi_export.compiler.verification.reach import settle_reach
from equi_export.package import fields
from equi_export.package.errors import ExportError
from equi_export.package.known_answer import record_answer
from equi_export.package.manifest import Manifest
from equi_export.potentials.adapter import Adapter
from equi_export.potentials.contract import Potential
from equi_export.potentials.structures import cluster, small_molecule

# The typical inputs have enough atoms to fill a large GPU, at the density of an oxide or of water.
_TYPICAL_ATOMS, _TYPICAL_SPACING, _TYPICAL_ELEMENTS = 14**3, 2.3, 3


@dataclass(frozen=True)
class PotentialSubject(Subject):
    module: Potential
    adapter: Adapter
    form: RadialForm
    kind = "potential"

    def placed(self, graph: Sequence[Tensor], variant: int = 0) -> list[Tensor]:
        return placed(graph, self.module, self.dtype, variant)

    def frozen(self) -> tuple[torch.nn.Module, Manifest]:
        potential, adapter, options = self.module, self.adapter, self.options
        options.log.stage(f"using {self.form}")
        try:
            graph = trace_energy(potential, self.signature.args, self.target, options.log)
        except Exception:
            self._refuse_a_broken_source()
            raise
        facts = settle_reach(graph, self) | {
            "kind": "potential",
            "cutoff": potential.cutoff,
            "elements": potential.elements,
            "head": adapter.head,
            "heads": list(adapter.heads),
            "reference_energies": potential.reference_energies.tolist(),
            "extra_inputs": [one.described() for one in potential.extra_inputs],
            "descriptor_layers": adapter.descriptor_layers if "descriptors" in potential.extra_outputs else None,
            "has_energy": adapter.has_energy,
            "properties": adapter.properties,
            "totals": [name for name in adapter.totals if name in potential.extra_outputs],
            "heat_flux": bool(options.heat_flux),
            "radial_form": self.form.name,
            "radial_form_reason": self.form.reason,
            "tables": None,
            "exchanges": None,
            "dropped": {},
            "narrowed": {},
        }
        return self.rewritten(graph, facts)

    def rewritten(self, graph: EnergyGraph, facts: Manifest) -> tuple[torch.nn.Module, Manifest]:
        """Return the potential after the passes over its energy, and `facts` together with theirs."""
        if self.target.backend == "aten":  # the passes need our kernels
            return self.module, facts
        with torch.device("cpu"):
            facts |= run_passes(energy_passes(self.target, self.form, self.options.log), graph, self.options.log)
        return self.module.with_energy(graph.tidy(), facts["exchanges"] is not None), facts

    def without_tables(self, reason: str) -> "PotentialSubject":
        if self.form.was_asked_for:
            raise ExportError(f"tabulate=True cannot be met: {reason}. Leave `tabulate` unset.")
        return dataclasses.replace(self, form=RadialForm(None, reason))

    def typical_inputs(self) -> list[Tensor]:
        cutoff, elements = self.module.cutoff, self.module.elements
        spacing = max(_TYPICAL_SPACING, cutoff / 3)  # which limits the edges of a model with a long cutoff
        given = fields.by_name(cluster(_TYPICAL_ATOMS, spacing, elements[-_TYPICAL_ELEMENTS:], cutoff))
        order = given["edge_index"][0].argsort(stable=True)  # as a neighbour list has them
        edges = {"edge_index": given["edge_index"][:, order], "edge_vectors": given["edge_vectors"][order]}
        return self.placed(fields.inputs_from(**{**given, **edges}))

    def check(self, run: Run, traced: Traced, manifest: Manifest) -> Manifest:
        try:
            verified = verify_potential(run, self, manifest) if self.options.verify else None
        except Disagreement as failure:
            if self.form.table_precision and not self.form.was_asked_for:
                raise UnfitForTables(f"with tables, {failure.finding}") from failure
            raise
        inputs = self._small_molecule()
        answer = record_answer(dict(zip(self.signature.tensors, inputs)), run([inputs])[0], self.precision)
        return {"verified": verified, "known_answer": answer}

    def _small_molecule(self) -> list[Tensor]:
        return self.placed(small_molecule(self.module.elements, self.module.cutoff))

    def _refuse_a_broken_source(self) -> None:
        try:
            self.reference(*self._small_molecule())
        except AttributeError as failure:
            raise too_old(failure) from failure


def too_old(failure: AttributeError) -> ExportError:
    """A model that was saved by a much older release of its library opens, and then lacks what today's code needs."""
    return ExportError(
        f"the model itself cannot run here: {failure}. If another release of its library saved it, load its weights "
        "into a model that this release has built, or export under that release."
    )
