import re
import runpy

import numpy as np
import pytest

import baregpu as bg
from tests.machines import ENGINES, ROOT

EXAMPLE = ROOT / "examples" / "train_digits.py"


def test_the_network_reaches_97_percent(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("sys.argv", ["train_digits.py", "--device", "cpu", "--save", str(tmp_path / "weights")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert float(re.search(r"held-out images: (.*)%", capsys.readouterr().out)[1]) >= 97
    assert bg.load(tmp_path / "weights", "cpu")["0.weight"].shape == (16, 1, 3, 3)


@pytest.mark.parametrize("engine", ENGINES[1:], indirect=True)
def test_each_engine_gives_the_losses_of_cpu(engine):
    train = runpy.run_path(str(EXAMPLE))["train"]
    np.testing.assert_allclose(train(4, engine.name)[1], train(4, "cpu")[1], rtol=1e-3)
