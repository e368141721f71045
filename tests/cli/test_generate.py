import json

import pytest

from tests.machines import DEVICES, ROOT
from tests.models import tiny

RECORDED = json.loads((ROOT / "tests/models/greedy_tokens.json").read_text())
"""What transformers generates; tests/outside/test_transformers.py checks that it still does."""


# Every device gets GPT-2's long prompt. The other cases differ only above the drivers.
@pytest.mark.parametrize(
    ("device", "case"),
    [
        pytest.param(name, case, id=f"{label}-{case['model']}-{len(case['prompt'])}")
        for name, label in DEVICES.items()
        for case in (RECORDED if name in ("cpu", "amd:0") else RECORDED[1:2])
    ],
    indirect=["device"],
)
def test_real_models_give_transformers_tokens(cli, device, case):
    result = cli.json("generate", "--model", case["model"], "--device", device, "--max-tokens", 12, case["prompt"])
    assert (result["tokens"], result["text"]) == (case["tokens"], case["text"])
    assert result["decode_tokens_per_s"] > 0
    assert result["mock"] is (device.name != "cpu")


@pytest.mark.parametrize("length", [0, 1, 31, 32, 33, 70])
def test_prompts_around_the_chunk_size(cli, device, model, length):
    prompt = ("The quick brown fox jumps over the lazy dog. " * 2)[:length]
    result = cli.json("generate", "--model", model, "--device", device, "--max-tokens", 6, prompt)
    assert result["tokens"] == tiny.greedy(prompt, 6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_weights(cli, device, model, dtype):
    result = cli.json("generate", "--model", model, "--device", device, "--max-tokens", 3, "--dtype", dtype, "abc")
    assert result["tokens"] == tiny.greedy("abc", 3)


def test_streamed_text_is_the_prompt_and_the_decoded_tokens(cli, model):
    arguments = ("generate", "--model", model, "--device", "cpu", "--max-tokens", 40, "né")
    assert cli.output(*arguments) == "né" + cli.json(*arguments)["text"] + "\n"


def test_an_interruption_ends_the_line_of_text(cli, model, monkeypatch):
    def generate(*_, **__):
        yield from tiny.greedy("abc", 3)
        raise KeyboardInterrupt

    arguments = ("generate", "--model", model, "--device", "cpu", "abc")
    monkeypatch.setattr("baregpu.models.language.LanguageModel.generate_tokens", generate)
    status, out, err = cli.run(*arguments)
    assert (status, out[:3], out[-1]) == (130, "abc", "\n")
    assert err.endswith("baregpu: interrupted\n")


def test_no_tokens_and_one_token(cli, model):
    for count in (0, 1):
        result = cli.json("generate", "--model", model, "--device", "cpu", "--max-tokens", count, "abc")
        assert (result["tokens"], result["decode_tokens_per_s"]) == (tiny.greedy("abc", 1)[:count], None)


def test_an_end_token_stops_the_text(cli, tmp_path):
    expected = tiny.greedy("abc", 8)
    folder = tiny.write_model(tmp_path, eos_token_id=[expected[3]])
    tokens = cli.json("generate", "--model", folder, "--device", "cpu", "abc")["tokens"]
    assert tokens == expected[: expected.index(expected[3]) + 1]


@pytest.mark.parametrize("length", [77, 80])
def test_a_full_context_stops_the_text_and_says_so(cli, device, model, length):
    status, out, err = cli.run("generate", "--model", model, "--device", device, "--json", "x" * length)
    assert status == 0
    assert json.loads(out)["tokens"] == tiny.greedy("x" * length, 81 - length)
    assert "context of 80 tokens is full" in err


def test_a_prompt_longer_than_the_context(cli, model):
    assert "81 tokens, but the model's context holds 80" in cli.error("generate", "--model", model, "x" * 81)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "/no/such/folder"], "there is no folder '/no/such/folder'"),
        (["--model", ""], "there is no folder ''"),
        (["--model", __file__], "is a file"),
        (["--device", "tpu:0"], "'tpu:0' is not a device name; this machine has amd:0"),
        (["--device", "amd:99"], "there is no device amd:99"),
        (["--device", "amd:0,cpu"], "one device"),
        (["--max-tokens", "-1"], "not a whole number"),
        (["--dtype", "int8"], "invalid choice"),
    ],
)
def test_bad_arguments_get_one_line(cli, arguments, cause):
    assert cause in cli.error("generate", *arguments, "Hello")


def test_a_prompt_that_is_not_utf8(cli, model):
    assert "not valid UTF-8" in cli.error("generate", "--model", model, "caf\udce9")
