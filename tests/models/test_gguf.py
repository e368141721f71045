"""GGUF files, whole or damaged, and the tokenizers in them."""

import os
import shutil
import struct

import gguf
import numpy as np
import pytest

import baregpu as bg
from baregpu.models import LanguageModel
from baregpu.models.files import ModelFiles
from baregpu.models.gguf_header import read_header
from baregpu.models.gguf_model import GgufModel
from baregpu.models.source import ModelSource
from tests.machines import run_python
from tests.models import tiny, tiny_llama

FIRST_KEY = 24
"""After the magic, the version and the two counts."""


def tokens(path):
    model = LanguageModel.from_pretrained(path, device="cpu")
    return list(model.generate_tokens(model.encode("abc"), max_tokens=4))


def refusal(path):
    with pytest.raises(bg.Error) as caught:
        tokens(path)
    assert path.name in str(caught.value)
    return str(caught.value)


def put(data, offset, code, value):
    return data[:offset] + struct.pack(code, value) + data[offset + struct.calcsize(code) :]


def after(data, name):
    return data.index(name) + len(name)


@pytest.fixture
def path(tmp_path):
    return tiny_llama.write_gguf(tmp_path / "modèles à moi" / "mon modèle.gguf")


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_float_types_of_both_architectures(tmp_path, kind):
    assert tokens(tiny_llama.write_gguf(tmp_path / "llama.gguf", kind=kind)) == tiny_llama.greedy("abc", 4)
    assert tokens(tiny.write_gguf(tmp_path / "gpt2.gguf", kind)) == tiny.greedy("abc", 4)


def test_by_its_folder_or_with_no_suffix(path):
    assert tokens(path.parent) == tiny_llama.greedy("abc", 4)
    assert tokens(shutil.copy(path, path.with_name("sha256-0123"))) == tiny_llama.greedy("abc", 4)
    shutil.copy(path, path.with_name("other.gguf"))
    assert "several GGUF files" in refusal(path.parent)


def test_a_file_in_the_hubs_cache(path, tmp_path):
    repository, commit = tmp_path / "hub/models--me--mine", "0" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    shutil.copy(path, repository / f"snapshots/{commit}/m-Q8_0.gguf")
    source = """
        import baregpu as bg
        for name in ("me/mine/m-Q8_0.gguf", "me/mine/other.gguf"):
            try:
                print(bg.models.LanguageModel.from_pretrained(name, device="cpu").context_length)
            except bg.Error as error:
                print(error)
    """
    found, absent = run_python(source, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "hub")).splitlines()
    assert found == "131072"
    assert "'me/mine/other.gguf' is no file here, and cannot be downloaded" in absent


def test_short_reads_and_small_chunks(path, monkeypatch):
    read = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, targets, offset: read(file, [targets[0][:1001]], offset))
    monkeypatch.setattr("baregpu.models.weights.CHUNK_BYTES", 3000)
    assert tokens(path) == tokens(tiny_llama.write_model(path.with_name("folder"))) == tiny_llama.greedy("abc", 4)


def test_a_tensor_beyond_4_gib(tmp_path):
    values, gap = np.arange(64, dtype=np.float32), 5 << 30
    path = tiny.save_gguf(tmp_path / "m.gguf", "llama", {}, {"far": values})
    data, start = path.read_bytes(), read_header(path)[1]["far"].offset
    with path.open("wb") as file:
        file.write(put(data, after(data, b"far") + 16, "<Q", gap)[:start])
        file.seek(start + gap)
        file.write(data[start:])
    weights = GgufModel(ModelSource(path), path.name).weights(2)
    np.testing.assert_array_equal(weights.load("far", (64,), bg.float32, "cpu").numpy(), values)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "damaged or truncated"),
        (lambda data: data[:500], "damaged or truncated"),
        (lambda data: data[:-40], "ends at byte"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html>", "is not a GGUF file"),
        (lambda data: put(data, 4, "<I", 1), "GGUF version 1 is not supported"),
        (lambda data: put(data, 4, ">I", 3), "big-endian GGUF is not supported"),
        (lambda data: put(data, 8, "<Q", 1 << 60), "tensors, and the limit"),
        (lambda data: put(data, 16, "<Q", 1 << 60), "keys, and the limit"),
        (lambda data: put(data, FIRST_KEY, "<Q", 1 << 60), "its header runs to byte"),
        (lambda data: put(data, after(data, b"ggml.tokens") + 8, "<Q", 1 << 40), "items, and the limit"),
        (lambda data: put(data, after(data, b"ggml.tokens") + 4, "<I", 9), "it nests arrays"),
        (lambda data: put(data, after(data, b"ggml.tokens"), "<I", 99), "a value has type 99"),
        (lambda data: put(data, after(data, b"token_embd.weight"), "<I", 5), "5 axes"),
        (lambda data: put(data, after(data, b"token_embd.weight") + 12, "<Q", 1 << 50), "ends at byte"),
        (lambda data: put(data, after(data, b"token_embd.weight") + 12, "<Q", 300), "overlaps another tensor"),
        (lambda data: put(data, after(data, b"token_embd.weight") + 20, "<I", 10), "the type Q2_K"),
        (lambda data: put(data, after(data, b"token_embd.weight") + 20, "<I", 999), "the type 999"),
        (lambda data: put(data, after(data, b"token_embd.weight") + 20, "<I", 12), "not whole blocks of Q4_K"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "a name occurs twice"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.7.ffn_up"), "lack 'blk.1.ffn_up.weight'"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture 'mamba' is not supported"),
    ],
)
def test_damaged_files_are_named(path, damage, cause):
    path.write_bytes(damage(path.read_bytes()))
    assert cause in refusal(path)


def test_random_damage_to_the_header_loads_or_is_refused(path):
    data, random, refused = path.read_bytes(), np.random.default_rng(9), 0
    end = min(entry.offset for entry in read_header(path)[1].values())
    for offset in random.integers(0, end, 150):
        path.write_bytes(put(data, offset, "B", random.integers(256)))
        try:
            LanguageModel.from_pretrained(path, device="cpu").encode("abc")
        except bg.Error:
            refused += 1
    assert 30 < refused < 150


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"llama.rope.scaling.type": "yarn"}, "llama.rope.scaling.type 'yarn' is not supported"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count must be the size of a head"),
        ({"llama.expert_count": 8}, "mixtures of experts are not supported"),
        ({"llama.block_count": None}, "llama.block_count is missing"),
        ({"llama.feed_forward_length": 32}, "has shape (64, 32), but metadata implies (32, 32)"),
        ({"tokenizer.ggml.model": "bert"}, "tokenizer.ggml.model 'bert' is not supported"),
        ({"tokenizer.ggml.pre": "viking"}, "tokenizer.ggml.pre 'viking' is not supported"),
        ({"tokenizer.ggml.token_type": [1]}, "1 items for 257 tokens"),
        ({"tokenizer.ggml.eos_token_id": 257}, "beyond the 257 tokens"),
        ({"split.count": 2}, "one part of a model"),
    ],
)
def test_metadata_that_does_not_fit(tmp_path, metadata, cause):
    assert cause in refusal(tiny_llama.write_gguf(tmp_path / "m.gguf", metadata=metadata))


def files_with(tmp_path, pieces, types, **keys):
    keys |= {"tokens": pieces, "token_type": [kind.value for kind in types]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return ModelFiles(ModelSource(tiny_llama.write_gguf(tmp_path / "m.gguf", metadata=metadata)))


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", ["1234", "Ġ", "a", "b", "<|im_end|>"]),
        ("smollm", ["1", "2", "3", "4", "Ġ", "a", "b", "<|im_end|>"]),
        ("llama-bpe", ["<|endoftext|>", "123", "4", "Ġab", "<|im_end|>"]),
    ],
)
def test_byte_pairs_follow_the_pre_tokenizer(tmp_path, pre, expected):
    pieces = [*tiny.gguf_vocabulary()["tokenizer.ggml.tokens"], "12", "123", "1234", "Ġab", "<|im_end|>"]
    types = [gguf.TokenType.CONTROL if piece.startswith("<|") else gguf.TokenType.NORMAL for piece in pieces]
    files = files_with(tmp_path, pieces, types, pre=pre, merges=["1 2", "12 3", "123 4"])
    assert [pieces[token] for token in files.tokenizer.encode("1234 ab<|im_end|>", framed=True)] == expected
    assert files.end_tokens == (256, 261)
    text = "né 日本語\t\xad🙂\n 12"
    assert files.tokenizer.decode(files.tokenizer.encode(text + "<|im_end|>", framed=True)) == text


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(tmp_path):
    words = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0, "aa": -0.5}
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    types = [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.BYTE] * 256 + [gguf.TokenType.NORMAL] * len(words)
    keys = {"model": "llama", "scores": [0.0] * 258 + list(words.values()), "bos_token_id": 0, "eos_token_id": 1}
    tokenizer = files_with(tmp_path, pieces, types, **keys).tokenizer
    encoded = tokenizer.encode("abc aaaé</s>a", framed=True)
    assert [pieces[token] for token in encoded] == ["<s>", "▁a", "bc", "▁", "aa", "a", "<0xC3>", "<0xA9>", "</s>", "▁a"]
    assert tokenizer.decode(encoded) == "abc aaaé a"
    assert list(tokenizer.pieces(encoded[3:], before=encoded[:3])) == [" ", "aa", "a", "é", " a"]
