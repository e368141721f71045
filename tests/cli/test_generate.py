import json

import pytest

import baregpu as bg
from tests.machines import BARE_NVIDIA_CARDS, DEVICES, ROOT
from tests.models import tiny, tiny_llama

RECORDED = json.loads((ROOT / "tests/models/greedy_tokens.json").read_text())
"""What transformers generates; tests/outside/test_transformers.py checks that it still does."""
CHIPS = [name for name, card in DEVICES.items() if name.startswith(("amd:", "nv:", "qcom:")) and ":" not in card]
BARE = [name for name, card in DEVICES.items() if card in BARE_NVIDIA_CARDS]


def label(case):
    return f"{case['model']}-{len(case['prompt'])}"


def check_recorded(cli, device, case, count):
    options = ["--model", case["model"], "--device", device, "--max-tokens", count, *["--chat"] * case["chat"]]
    result = cli.json("generate", *options, case["prompt"])
    assert result["tokens"] == case["tokens"][:count]
    assert result["text"] == (case["text"] if count >= len(case["tokens"]) else case["text"][: len(result["text"])])
    assert result["decode_tokens_per_s"] > 0
    assert result["mock"] is (device.name != "cpu")


@pytest.mark.parametrize("device", CHIPS, ids=DEVICES.get, indirect=True)
def test_gpt2_gives_transformers_tokens_on_each_chip(cli, device):
    check_recorded(cli, device, RECORDED[0], 4)


@pytest.mark.parametrize("device", BARE, ids=DEVICES.get, indirect=True)
def test_a_bare_nvidia_card_gives_transformers_tokens(cli, device):
    check_recorded(cli, device, RECORDED[0], 2)


@pytest.mark.parametrize("case", [RECORDED[1], RECORDED[4]], ids=label)
def test_long_prompts_give_transformers_tokens(cli, engine, case):
    check_recorded(cli, engine, case, 12)


@pytest.mark.parametrize("case", [*RECORDED[2:4], *RECORDED[5:]], ids=label)
def test_other_real_models_and_prompts(cli, case):
    check_recorded(cli, bg.device("cpu"), case, 12)


def test_chat_prints_only_the_answer(cli, tmp_path):
    expected = tiny_llama.greedy("<|endoftext|>[user]hi\n[assistant]", 6)
    for path in (tiny_llama.write_model(tmp_path), tiny_llama.write_gguf(tmp_path / "m.gguf")):
        arguments = ("generate", "--model", path, "--device", "cpu", "--max-tokens", 6, "--chat", "hi")
        assert cli.json(*arguments)["tokens"] == expected
        assert cli.output(*arguments) == tiny.make_tokenizer().decode(expected) + "\n"


def test_chat_needs_a_template(cli, model):
    assert "has no chat template" in cli.error("generate", "--model", model, "--chat", "hi")


def test_sampling_options(cli, model):
    def tokens(*options):
        return cli.json("generate", "--model", model, "--device", "cpu", "--max-tokens", 12, *options, "abc")["tokens"]

    warm = ("--temperature", 3)
    assert tokens(*warm, "--seed", 1) == tokens(*warm, "--seed", 1) != tokens(*warm, "--seed", 2)
    assert tokens(*warm) != tokens(*warm)
    assert tokens(*warm, "--top-p", 1e-6) == tokens("--seed", 1) == tiny.greedy("abc", 12)
    assert tokens("--top-p", 0.99, "--seed", 1) == tokens("--top-p", 0.99, "--seed", 1, "--temperature", 1)


@pytest.mark.parametrize("length", [0, 1, 31, 32, 33, 70])
def test_prompts_around_the_chunk_size(cli, engine, model, length):
    prompt = ("The quick brown fox jumps over the lazy dog. " * 2)[:length]
    result = cli.json("generate", "--model", model, "--device", engine, "--max-tokens", 6, prompt)
    assert result["tokens"] == tiny.greedy(prompt, 6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_weights(cli, engine, model, dtype):
    result = cli.json("generate", "--model", model, "--device", engine, "--max-tokens", 3, "--dtype", dtype, "abc")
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
        (["--device", "amd:0,cpu,amd"], "amd:0 comes twice"),
        (["--device", "amd:0,amd:99"], "there is no device amd:99"),
        (["--device", "amd:0,"], "'' is not a device name"),
        (["--max-tokens", "-1"], "not a whole number"),
        (["--dtype", "int8"], "invalid choice"),
        (["--model", "absent.gguf"], "there is no file 'absent.gguf'"),
        (["--temperature", "-1"], "not a number, 0 or more"),
        (["--temperature", "nan"], "not a number, 0 or more"),
        (["--top-p", "0"], "above 0 and at most 1"),
        (["--top-p", "0,9"], "above 0 and at most 1"),
        (["--seed", str(2**64)], "from 0 to 2^64 - 1"),
    ],
)
def test_bad_arguments_get_one_line(cli, arguments, cause):
    assert cause in cli.error("generate", *arguments, "Hello")


def test_a_prompt_that_is_not_utf8(cli, model):
    assert "not valid UTF-8" in cli.error("generate", "--model", model, "caf\udce9")
