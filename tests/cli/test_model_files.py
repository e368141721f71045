"""The forms in which users bring a model, whole or damaged."""

import json
import os
import struct

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.machines import run_command
from tests.models import tiny, tiny_llama


def tokens(cli, folder):
    return cli.json("generate", "--model", folder, "--device", "cpu", "--max-tokens", 4, "abc")["tokens"]


def refusal(cli, folder):
    return cli.error("generate", "--model", folder, "--device", "cpu", "abc")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_stored_dtypes(cli, tmp_path, dtype):
    weights = {name: value.astype(dtype) for name, value in tiny.make_weights().items()}
    assert tokens(cli, tiny.write_model(tmp_path, weights)) == tiny.greedy("abc", 4)


def test_several_files_with_an_index_and_a_prefix(cli, model):
    weights = {f"transformer.{name}": value for name, value in tiny.make_weights().items()}
    files = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, model / file)
    (model / "model.safetensors").unlink()
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert tokens(cli, model) == tiny.greedy("abc", 4)


def test_llama_in_several_files_of_bfloat16_saved_on_windows(cli, tmp_path):
    folder = tiny_llama.write_model(tmp_path / "modèle à moi", comment="déjà vu")
    weights = {name: value.astype(ml_dtypes.bfloat16) for name, value in tiny_llama.make_weights().items()}
    files = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "generation_config.json").write_text('{\n"eos_token_id": 256\n}')
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert tokens(cli, folder) == tiny_llama.greedy("abc", 4)


def test_a_tensor_beyond_2_gib(cli, model):
    path, gap = model / "model.safetensors", 3 << 30
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = {
        name: entry | {"data_offsets": [offset + gap for offset in entry["data_offsets"]]}
        for name, entry in json.loads(data[8:start]).items()
    }
    text = json.dumps(header | {"gap": {"dtype": "U8", "shape": [gap], "data_offsets": [0, gap]}}).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.seek(gap, os.SEEK_CUR)
        file.write(data[start:])
    assert tokens(cli, model) == tiny.greedy("abc", 4)


def test_an_index_cannot_lead_out_of_the_folder(cli, model):
    (model / "model.safetensors").rename(model.parent / "outside.safetensors")
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"wte.weight": "../outside.safetensors"}}')
    assert "files in the same folder" in refusal(cli, model)


def test_an_untied_head_and_scaling_by_layer(cli, tmp_path):
    weights = tiny.make_weights()
    weights["lm_head.weight"] = weights["wte.weight"][::-1].copy()
    settings = {"tie_word_embeddings": False, "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
    expected = tiny.greedy("abc", 4, weights, scale=lambda layer, size: 1 / (layer + 1))
    assert tokens(cli, tiny.write_model(tmp_path, weights, **settings)) == expected


def test_a_tokenizer_in_two_files(cli, model):
    (model / "tokenizer.json").unlink()
    tiny.make_tokenizer().save_model(str(model))
    assert tokens(cli, model) == tiny.greedy("abc", 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(cli, tmp_path, encoding):
    folder = tiny.write_model(tmp_path, comment="déjà vu")
    for path in (folder / "config.json", folder / "tokenizer.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert tokens(cli, folder) == tiny.greedy("abc", 4)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-5], "damaged or truncated"),
        ("model.safetensors", lambda data: b"", "damaged or truncated"),
        ("model.safetensors", lambda data: struct.pack("<Q", 1 << 60) + data[8:], "damaged or truncated"),
        ("model.safetensors", lambda data: data.replace(b"[257,24]", b"[957,24]"), "damaged or truncated"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("config.json", lambda data: data[:-5], "not valid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("config.json", lambda data: b'{"a": "\xe9"}', "save it as UTF-8"),
        ("tokenizer.json", lambda data: b"{}", "is not a tokenizer"),
    ],
)
def test_damaged_files_are_named(cli, model, file, damage, cause):
    (model / file).write_bytes(damage((model / file).read_bytes()))
    line = refusal(cli, model)
    assert str(model / file) in line
    assert cause in line


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_missing_files_are_named(cli, model, file):
    (model / file).unlink()
    assert f"has no {file}" in refusal(cli, model)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "bert"}, "architecture 'bert' is not supported"),
        ({"activation_function": "relu"}, "activation_function 'relu'"),
        ({"n_layer": "2"}, "n_layer must be"),
        ({"n_layer": 3}, "lack 'h.2.ln_1.weight'"),
        ({"n_head": 5}, "multiple of n_head"),
        ({"n_embd": 48}, "has shape (257, 24), but config.json implies (257, 48)"),
        ({"vocab_size": 10}, "beyond its vocab_size"),
        ({"eos_token_id": "x"}, "eos_token_id must be"),
    ],
)
def test_a_config_that_does_not_fit(cli, tmp_path, settings, cause):
    assert cause in refusal(cli, tiny.write_model(tmp_path, **settings))


def test_a_hub_id_that_cannot_be_downloaded(tmp_path):
    arguments = ["-m", "baregpu", "generate", "--model", "models/mine", "Hello"]
    result = run_command(arguments, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert "'models/mine' is no folder, and its config.json cannot be downloaded" in result.stderr
