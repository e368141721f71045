"""Models and training on the larger machines, which take too long for the default tests."""

import numpy as np
import pytest
from tqdm import tqdm

import baregpu as bg
from baregpu import machine
from baregpu.models import LanguageModel
from baregpu.models.decoder import Decoder
from tests.cli.conftest import cli  # noqa: F401
from tests.cli.test_generate import RECORDED
from tests.conformance.kernels import assert_works
from tests.conformance.test_between_devices import faulting
from tests.distributed.test_example import follows_one_card
from tests.models import tiny
from tests.models.test_parallel import MACHINES, llama_follows_the_reference, on


@pytest.mark.parametrize("devices", [on(spec) for spec in MACHINES])
def test_training_follows_one_card(mockgpu, devices):
    follows_one_card(devices)


@pytest.mark.parametrize("devices", [on("gfx1100:pci*6", "seed=1")])
def test_gpt2_gives_transformers_tokens(mockgpu, devices):
    model, case = LanguageModel.from_pretrained(RECORDED[0]["model"], device=devices), RECORDED[0]
    assert list(model.generate_tokens(model.encode(case["prompt"]), max_tokens=4)) == case["tokens"][:4]


@pytest.mark.parametrize("devices", [on("gfx1100:pci*6"), on("gfx1100*4"), on("sm_89*2")])
def test_a_quantised_llama(mockgpu, tmp_path, devices):
    llama_follows_the_reference(tmp_path, devices)


@pytest.mark.parametrize("devices", [on("gfx1100*4")])
def test_gpt2_with_more_cards_than_heads_samples_as_one_card(mockgpu, tmp_path, devices):
    def sampled(model):
        return list(model.generate_tokens([1], max_tokens=6, temperature=2, top_p=0.9, seed=3))

    expected = sampled(LanguageModel.from_pretrained(tiny.write_model(tmp_path), device="cpu"))
    assert sampled(LanguageModel.from_pretrained(tmp_path, device=devices)) == expected


@pytest.mark.parametrize("devices", [on("sm_89*2", "")])
def test_real_gpt2_loads_only_its_share_onto_each_card(mockgpu, cli, monkeypatch, devices):  # noqa: F811
    def used():
        return np.array([bg.device(name).sensors().memory_used_bytes for name in devices])

    def noting_memory(self, *arguments):
        load(self, *arguments)
        loaded.append(used())

    case, before, loaded, load = RECORDED[0], used(), [], LanguageModel.__init__
    monkeypatch.setattr(LanguageModel, "__init__", noting_memory)
    result = cli.json(
        "generate", "--model", case["model"], "--device", ",".join(devices), "--max-tokens", 4, case["prompt"]
    )
    assert result["tokens"] == case["tokens"][:4]
    assert (result["device"], result["mock"]) == (",".join(devices), True)
    assert set(result) == {"tokens", "text", "decode_tokens_per_s", "device", "mock"}
    share = 124_439_808 * 4 / len(devices)
    assert all(0.9 * share < grown < 1.2 * share for grown in loaded[0] - before)


def hanging(device):
    return device.commands().wait(device.signal(), 1)


@pytest.mark.parametrize("culprit", ["amd:0", "amd:1", "nv:0"])
@pytest.mark.parametrize(("trouble", "message"), [(faulting, "'add'"), (hanging, "no progress")])
def test_a_card_that_fails_ends_generate_with_one_line(cli, tmp_path, monkeypatch, culprit, trouble, message):  # noqa: F811
    names, predict = ["amd:0", "amd:1", "nv:0"], Decoder.predict
    arguments = ["generate", "--model", tiny.write_model(tmp_path), "--device", ",".join(names), "--max-tokens", 6, "a"]

    def failing_at_the_fourth_token(self, tokens):
        if len(tokens) == 4:
            patches.setattr("baregpu.hcq.device.DEFAULT_TIMEOUT_SECONDS", 2 if trouble is hanging else 60)
            bg.device(culprit).submit(trouble(bg.device(culprit)))
        return predict(self, tokens)

    monkeypatch.setattr("baregpu.cli.generate._progress", lambda *_: tqdm(disable=True))  # a slow start shows a bar
    with machine.mocked("gfx1100,gfx1100:pci,sm_89", "cus=4"):
        with monkeypatch.context() as patches:
            patches.setattr(Decoder, "predict", failing_at_the_fourth_token)
            line = cli.error(*arguments, "--json")
        assert culprit in line
        assert message in line
        if (culprit, trouble) == ("amd:0", faulting):
            names.remove(culprit)  # After a fault, KFD runs no more of the process's work.
        for name in names:
            bg.device(name).synchronize(10)
            assert_works(bg.device(name))
