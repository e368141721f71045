"""Files and prompts that could give wrong text without an error."""

import json
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import tokenizers

import baregpu as bg
from baregpu.models import LanguageModel, ResNet
from baregpu.models.gguf_tokenizer import gguf_tokenizer
from baregpu.models.settings import Settings
from baregpu.models.tokenizer import LibraryTokenizer
from tests.models import tiny_llama


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"llama.block_count": 1}, r"has 'blk\.1\."),
        ({"llama.attention.causal": False}, "attention.causal must be true"),
        ({"llama.attention.scale": 0.5}, "attention.scale must be 0"),
        ({"llama.rope.scaling.attn_factor": 1.5}, "attn_factor must be 1"),
    ],
)
def test_gguf_keys_that_change_the_model(tmp_path, metadata, cause):
    with pytest.raises(bg.Error, match=cause):
        LanguageModel.from_pretrained(tiny_llama.write_gguf(tmp_path / "m.gguf", metadata=metadata), device="cpu")


def test_a_gguf_tensor_that_would_be_left_out(tmp_path):
    weights = tiny_llama.make_weights() | {"model.layers.1.mlp.down_proj.bias": np.ones(32, np.float32)}
    with pytest.raises(bg.Error, match=r"has 'blk\.1\.ffn_down\.bias'"):
        LanguageModel.from_pretrained(tiny_llama.write_gguf(tmp_path / "m.gguf", weights), device="cpu")


def test_sentencepiece_has_its_usual_start_and_end_tokens(tmp_path):
    values = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "\u2581", "a"]}
    tokenizer = gguf_tokenizer(Settings(tmp_path, values))
    assert (tokenizer.encode("a", framed=True), tokenizer.end_tokens) == ([1, 3, 4], (2,))


def test_characters_in_byte_tokens_after_a_prompt_of_such():
    library = tokenizers.Tokenizer(tokenizers.models.BPE({f"<0x{n:02X}>": n for n in range(256)}, []))
    library.decoder = tokenizers.decoders.ByteFallback()
    assert "".join(LibraryTokenizer(library).pieces("語".encode(), list("日本語".encode()))) == "語"


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers(engine, tmp_path, temperature):
    weights = tiny_llama.make_weights()
    weights["lm_head.weight"][7, 3] = np.nan
    model = LanguageModel.from_pretrained(tiny_llama.write_model(tmp_path, weights), device=engine)
    with pytest.raises(bg.Error, match="not finite"):
        model.generate("abc", max_tokens=2, temperature=temperature)


def test_a_resnet_that_claims_millions_of_classes(tmp_path):
    tiny_llama.write_model(tmp_path, {"fc.bias": np.zeros(10, np.float32)})
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet50", "num_classes": 1 << 24}))
    with pytest.raises(bg.Error, match=r"'fc\.bias' has shape \(10,\)"):
        ResNet.from_pretrained(tmp_path, device="cpu")


def test_logits_as_the_cache_grows_and_is_cut_back(tmp_path):
    model = LanguageModel.from_pretrained(tiny_llama.write_model(tmp_path, max_position_embeddings=600), device="cpu")
    tokens = np.random.default_rng(0).integers(0, 256, 600).tolist()
    for length in (255, 256, 257, 250, 511, 513, 599, 600, 1, 600):
        np.testing.assert_allclose(model.logits(tokens[:length]).numpy(), tiny_llama.logits(tokens[:length]), atol=1e-3)


def test_a_mirror_that_answers_a_bare_404_for_files_that_a_model_lacks(tmp_path, monkeypatch):
    class NotFound(Exception):
        response = SimpleNamespace(status_code=404)

    def download(_, file):
        if not (tmp_path / file).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(file) from NotFound()
        return tmp_path / file

    tiny_llama.write_model(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    model = LanguageModel.from_pretrained("owner/model", device="cpu")
    assert model.decode(model.encode([{"role": "user", "content": "hi"}])) == "[user]hi\n[assistant]"
