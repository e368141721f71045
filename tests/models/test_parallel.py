"""Tensor-parallel models give what one card gives, and each card holds only its share.

tests/outside/test_many_cards.py has the larger machines.
"""

import itertools
import os

import gguf
import numpy as np
import pytest

import baregpu as bg
from baregpu.hcq.queue import Queue
from baregpu.models import LanguageModel
from baregpu.models.shares import Share
from tests.models import tiny_llama

MACHINES = {
    "gfx1100:pci*6": [f"amd:{number}" for number in range(6)],
    "gfx1100*4": [f"amd:{number}" for number in range(4)],
    "sm_89*2": ["nv:0", "nv:1"],
    "gfx1100,sm_89": ["nv:0", "amd:0"],
}
STRICT = "sanitize,seed=1"
UNEVEN = {"num_attention_heads": 6, "head_dim": 16, "intermediate_size": 160, "num_hidden_layers": 1}
"""Three heads end in the middle of a block of 32, and five blocks do not divide among the cards."""
BIASED = UNEVEN | tiny_llama.VARIANTS["linear"]


def on(spec, options=STRICT):
    return pytest.param(MACHINES[spec], marks=pytest.mark.mockgpu(spec, options=options), id=spec)


def quantised(tmp_path, kind, **settings):
    weights, kind = tiny_llama.make_weights(**settings), gguf.GGMLQuantizationType[kind]
    rounded = {name: gguf.dequantize(gguf.quantize(w, kind), kind) if w.ndim == 2 else w for name, w in weights.items()}
    return tiny_llama.write_gguf(tmp_path / "m.gguf", weights, kind.name, **settings), rounded


def llama_follows_the_reference(tmp_path, devices):
    path, rounded = quantised(tmp_path, "Q5_0", **BIASED)
    model = LanguageModel.from_pretrained(path, device=devices)
    for tokens in ([5], [5, 200], [5, 200, 256]):
        np.testing.assert_allclose(
            model.logits(tokens).numpy(), tiny_llama.logits(tokens, rounded, **BIASED), atol=2e-4
        )


@pytest.mark.parametrize(("queries", "keys"), [(9, 3), (12, 12), (32, 8), (8, 1), (1, 1), (14, 2)])
def test_each_query_head_is_on_one_card_with_its_keys(queries, keys):
    for cards in range(1, 17):
        shares = [Share(number, cards).heads(queries, keys) for number in range(cards)]
        assert list(itertools.chain(*(share.queries for share in shares))) == list(range(queries))
        for share in shares:
            needed = [head // (queries // keys) for head in share.queries]
            assert needed == [key for key in share.keys for _ in range(len(share.queries) // len(share.keys))]


@pytest.mark.parametrize("devices", [on("gfx1100,sm_89")])
def test_a_quantised_llama(mockgpu, tmp_path, devices):
    llama_follows_the_reference(tmp_path, devices)


@pytest.mark.parametrize("devices", [on("gfx1100,sm_89", "")])
def test_a_step_is_one_replay_and_the_cache_stays_in_place_until_it_grows(mockgpu, tmp_path, monkeypatch, devices):
    monkeypatch.setattr("baregpu.models.decoder.MIN_CAPACITY", 8)
    model = LanguageModel.from_pretrained(tiny_llama.write_model(tmp_path), device=devices)

    def cache():
        cards = model._decoder.cache.cards
        return [(each.device.name, each.shape[1], each._cell.leaf().arg.buffer) for card in cards for each in card]

    tokens = list(range(9))
    for length in (1, 2):
        bg.eval(model.logits(tokens[:length]))
    before, queues, submit = cache(), [], Queue.submit
    assert [each[:2] for each in before] == [(device, 1) for device in devices for _ in range(2)]
    monkeypatch.setattr(Queue, "submit", lambda self, *a, **k: (queues.append(self), submit(self, *a, **k))[1])
    bg.eval(model.logits(tokens[:3]))
    assert len(devices) <= len(queues) == len(set(queues))
    assert cache() == before
    for length in range(4, 10):
        logits = model.logits(tokens[:length])
    np.testing.assert_allclose(logits.numpy(), tiny_llama.logits(tokens), atol=2e-4)


@pytest.mark.parametrize("devices", [on("gfx1100*4", "")])
def test_the_file_is_read_about_once(mockgpu, tmp_path, monkeypatch, devices):
    path, _ = quantised(tmp_path, "Q8_0", hidden_size=128, intermediate_size=256, head_dim=32, num_key_value_heads=4)
    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: (counts.append(read(*arguments)), counts[-1])[1])
    LanguageModel.from_pretrained(path, device=devices)
    assert 0.95 < sum(counts) / path.stat().st_size < 1.05
