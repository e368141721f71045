"""Files made by llama.cpp's own tools, and its tokens. Its programs must be on PATH (conda-forge's llama.cpp)."""

import io
import json
import subprocess

import gguf
import numpy as np
import pytest
import sentencepiece

from baregpu.models import LanguageModel
from baregpu.models.files import ModelFiles
from baregpu.models.gguf_header import TYPES, read_header
from baregpu.models.gguf_tokenizer import PATTERNS
from baregpu.models.source import ModelSource
from benchmarks import smollm
from tests.machines import ROOT
from tests.models import tiny_llama

TEXT = (
    "  Hello, I'M sure they'll pay $12345.678 (or 1e+9)!\n\n\tnaïve café 日本語 🙂🦙 ٣٤٥ x_y <= z ^~|\r\n"
    "<|im_start|>user\n<s> a</s>b    trailing   \n " + (ROOT / "docs/queues.md").read_text()[:3000]
)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}


def run(*arguments, text=None):
    done = subprocess.run(list(map(str, arguments)), input=text and text.encode(), capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def their_tokens(path, text):
    return json.loads(run("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable", text=text))


def our_tokens(path, text):
    return ModelFiles(ModelSource(path)).tokenizer.encode(text, framed=True)


def their_text(path, prompt, count):
    return run("llama-simple", "-m", path, "-n", count, prompt).decode(errors="replace")


def quantised(path, kind, *options):
    run("llama-quantize", *options, path, target := path.with_name(f"{kind}.gguf"), kind, 2)
    return target


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return smollm.write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", "F16")


def test_smollm_gives_llama_cpps_text_and_that_of_its_safetensors(smol):
    prompt, model = "Once upon a time, in 1969,", LanguageModel.from_pretrained(smol, device="cpu")
    text = model.generate(prompt, max_tokens=24)
    assert prompt + text + "\n" == their_text(smol, prompt, 24)
    original = LanguageModel.from_pretrained(smollm.NAME, device="cpu")
    assert text == original.generate(prompt, max_tokens=24)
    assert model.encode(QUESTION) == original.encode(QUESTION)
    assert model.encode(TEXT) == original.encode(TEXT)


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M"])
def test_quantised_smollm_answers_as_llama_cpp_does(smol, kind):
    """llama.cpp rounds activations to 8 bits too, so only a confident answer can be compared."""
    path = quantised(smol, kind)
    model = LanguageModel.from_pretrained(path, device="cpu")
    answer = model.generate(QUESTION, max_tokens=7)
    prompt = ModelFiles(ModelSource(path))._template.render(QUESTION)
    assert "Paris" in answer
    assert their_text(path, prompt, 7) == prompt + answer + "\n"


@pytest.mark.parametrize("kind", TYPES[1:])
def test_each_type_from_llama_quantize(tmp_path, kind):
    source = tiny_llama.write_gguf(tmp_path / "m.gguf", metadata={"tokenizer.ggml.merges": ["a b"]}, **WIDE)
    path = quantised(source, kind, "--pure")
    assert kind in {entry.type for entry in read_header(path)[1].values()}
    stored = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
    plain = LanguageModel.from_pretrained(rewritten(source, stored), device="cpu")
    ours = LanguageModel.from_pretrained(path, device="cpu")
    np.testing.assert_allclose(ours.logits([7]).numpy(), plain.logits([7]).numpy(), atol=1e-4)


def rewritten(path, values):
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        tensor.data[...] = values[tensor.name]
    return path


@pytest.mark.parametrize("variant", tiny_llama.VARIANTS)
def test_tiny_models_in_parts_give_llama_cpps_tokens(tmp_path, variant):
    """Which checks the order of Q's and K's rows, rope_freqs and the biases. Each token prints as its number."""
    pieces = ["<unk>", "<s>", "</s>", *"▁abcdefghij", *(f"[{number}]" for number in range(14, 256)), "<0x0A>"]
    keys = {"model": "llama", "pre": None, "tokens": pieces, "token_type": [2, 3, 3, *[1] * 253, 6]}
    metadata = {f"tokenizer.ggml.{k}": v for k, v in (keys | {"bos_token_id": 1, "eos_token_id": 2}).items()}
    settings = tiny_llama.VARIANTS[variant] | {"hidden_size": 64, "max_position_embeddings": 512}
    whole = tiny_llama.write_gguf(tmp_path / "m.gguf", metadata=metadata, **settings)
    run("llama-gguf-split", "--split-max-tensors", 10, whole, tmp_path / "part")
    first, prompt = min(tmp_path.glob("part-*")), "abcdefghij" * 3 + "gab"
    text = LanguageModel.from_pretrained(first, device="cpu").generate(prompt, max_tokens=8)
    assert len(text) > 20
    assert their_text(first, prompt, 8) == f"<s> {prompt}{text}\n"


@pytest.mark.parametrize("pre", PATTERNS)
def test_pre_tokenizers(smol, tmp_path, pre):
    metadata = {key: value for key, value in read_header(smol)[0].items() if key.startswith("tokenizer.ggml")}
    # SmolLM2 has no token of several digits, so it could not show where numbers are cut.
    numbers = [f"{a}{b}" for a in range(10) for b in range(10)] + ["123", "1234", "678"]
    metadata["tokenizer.ggml.tokens"] += numbers
    metadata["tokenizer.ggml.token_type"] += [1] * len(numbers)
    metadata["tokenizer.ggml.merges"] += [f"{number[:-1]} {number[-1]}" for number in numbers]
    path = tiny_llama.write_gguf(tmp_path / "m.gguf", metadata=metadata | {"tokenizer.ggml.pre": pre})
    assert our_tokens(path, TEXT) == their_tokens(path, TEXT)


def test_sentencepiece(tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((ROOT / "docs/queues.md").read_text().splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    keys = {
        "model": "llama",
        "pre": None,
        "tokens": [original.id_to_piece(token) for token in range(1000)],
        "scores": [original.get_score(token) for token in range(1000)],
        "token_type": [2, 3, 3, *[6] * 256, *[1] * 741],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    path = tiny_llama.write_gguf(tmp_path / "m.gguf", metadata={f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    assert our_tokens(path, TEXT) == their_tokens(path, TEXT)
    plain = TEXT.replace("s>", "")
    assert our_tokens(path, plain) == original.encode(plain, add_bos=True)
    assert ModelFiles(ModelSource(path)).tokenizer.decode(our_tokens(path, plain)) == plain
