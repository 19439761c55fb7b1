"""Whether a model is still the one that a package was made from."""

import functools

import torch

from equi_export.compiler.source import SourceModel
from equi_export.conversion.examples import placement
from equi_export.conversion.swap import copy_model
from equi_export.package.known_answer import known_inputs, wrong_output
from equi_export.package.manifest import Manifest, extra_outputs_of
from equi_export.potentials.contract import source_outputs
from equi_export.potentials.families import adapter_for
from equi_export.potentials.model_files import without_script_warnings


@without_script_warnings()
def gives_known_answer(model: torch.nn.Module, manifest: Manifest) -> bool:
    if (family := adapter_for(model)) is None:
        return False
    device, dtype = placement(model)
    adapter = family(copy_model(model), manifest["head"])
    call = functools.partial(source_outputs, adapter, outputs=extra_outputs_of(manifest))
    source = SourceModel(model, device, dtype or getattr(torch, manifest["dtype"]), call)
    results = source(*known_inputs(manifest, device))
    # Tables follow a float64 model no more closely than float32 does.
    answer = manifest["known_answer"].copy()
    answer["precision"] = "float32" if manifest["tables"] else answer["precision"]
    return wrong_output({**manifest, "known_answer": answer}, list(results.values())) is None
