"""Models and training on the larger machines, which take too long for the default tests."""

import pytest

from baregpu.models import LanguageModel
from tests.cli.test_generate import RECORDED
from tests.distributed.test_example import follows_one_card
from tests.models.test_parallel import on


@pytest.mark.parametrize("devices", [on("gfx1100:pci*6"), on("gfx1100*4"), on("sm_89*2")])
def test_training_follows_one_card(mockgpu, devices):
    follows_one_card(devices)


@pytest.mark.parametrize("devices", [on("gfx1100:pci*6", "seed=1")])
def test_gpt2_gives_transformers_tokens(mockgpu, devices):
    model, case = LanguageModel.from_pretrained(RECORDED[0]["model"], device=devices), RECORDED[0]
    assert list(model.generate_tokens(model.encode(case["prompt"]), max_tokens=4)) == case["tokens"][:4]
