"""The second model of a package with `heat_flux=True`: the same potential, with each atom's centroid virial."""

import dataclasses
import functools
from dataclasses import dataclass

import torch

from equi_export.compiler.analysis.walk import dependence_of_results
from equi_export.compiler.flux.marking import mark_hops
from equi_export.compiler.graph import EnergyGraph
from equi_export.compiler.passes.runner import run_passes
from equi_export.compiler.subject import Subject
from equi_export.compiler.subjects.potential import PotentialSubject
from equi_export.package.errors import ExportError
from equi_export.package.manifest import Manifest
from equi_export.potentials.flux import FluxPotential, Hops, source_outputs_with_flux


def flux_subjects(subject: Subject) -> list[Subject]:
    """Return the subject of the second model, if the options ask for one."""
    if not subject.options.heat_flux:
        return []
    assert isinstance(subject, PotentialSubject)
    call = functools.partial(source_outputs_with_flux, subject.adapter, outputs=subject.module.extra_outputs)
    return [FluxSubject(**{**vars(subject), "reference": dataclasses.replace(subject.reference, call=call)})]


@dataclass(frozen=True)
class FluxSubject(PotentialSubject):
    def rewritten(self, graph: EnergyGraph, facts: Manifest) -> tuple[torch.nn.Module, Manifest]:
        self.options.log.stage("adding the heat flux")
        if not facts["local"]:
            raise ExportError("the heat flux needs a local model, and in this one every atom can affect every other")
        if not self.options.verify and not dependence_of_results(graph).is_followed:
            raise ExportError("export cannot follow all of this model's messages, so its heat flux needs verify=True")
        _, facts = super().rewritten(graph, facts)
        hops = Hops()
        run_passes([functools.partial(mark_hops, hops=hops)], graph, self.options.log)
        potential = self.module.with_energy(graph.tidy(), facts["exchanges"] is not None, FluxPotential)
        potential.hops = hops
        return potential, facts
