"""Our own models and optimisers give the sanitizer nothing to report."""

import numpy as np
import pytest

from baregpu.models import LanguageModel
from tests.models import tiny
from tests.training.test_jitted_steps import Run

pytestmark = [
    pytest.mark.mockgpu(options="sanitize,seed=1"),
    pytest.mark.parametrize("mockgpu", ["gfx942", "sm_89"], indirect=True),
]


def test_gpt2(mockgpu, tmp_path):
    model = LanguageModel.from_pretrained(tiny.write_model(tmp_path), device=mockgpu)
    assert list(model.generate_tokens(model.encode("abc"), max_tokens=4)) == tiny.greedy("abc", 4)


def test_training_steps(mockgpu):
    np.testing.assert_allclose(Run(mockgpu).losses(3), Run("cpu").losses(3), rtol=1e-4)
