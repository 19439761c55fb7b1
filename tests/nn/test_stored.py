"""What users stored with a release opens in this one. A file in tests/stored is never written again."""

import gzip
from pathlib import Path

import pytest
import torch

import equi_export
from tests.nn.layer_cases import LAYERS
from tests.support import assert_matches


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].joinpath("stored").glob("layers-*.pt.gz")), ids=lambda p: p.name
)
def test_pickled_layers_and_state_dicts_give_their_stored_results(path, float64):
    with gzip.open(path) as file:
        stored = torch.load(file, weights_only=False)
    for name, (layer, weights, arguments, expected) in stored.items():
        fresh = LAYERS[name][0](equi_export)
        fresh.load_state_dict(weights)
        with equi_export.backend("aten"):
            assert_matches([layer(*arguments), fresh(*arguments)], [expected] * 2)
