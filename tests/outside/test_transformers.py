"""transformers, on PyTorch in float32, is the reference for generated text."""

import json

import pytest
import torch
import transformers

from tests.machines import DEVICES, ROOT, run_command

RECORDED = json.loads((ROOT / "tests/models/greedy_tokens.json").read_text())


def reference(name, prompt, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, inputs.input_ids.shape[1] :]
    return tokens.tolist(), tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: f"{case['model']}-{len(case['prompt'])}")
def test_the_recorded_tokens_are_transformers(case):
    assert reference(case["model"], case["prompt"], len(case["tokens"])) == (case["tokens"], case["text"])


@pytest.mark.parametrize("name", sorted({case["model"] for case in RECORDED}))
def test_a_long_text(name):
    prompt = " ".join(f"{n} squared is {n * n}." for n in range(1, 25))
    expected = reference(name, prompt, 48)
    for device in DEVICES:
        options = [f"--model={name}", f"--device={device}", "--max-tokens=48", "--json"]
        result = run_command(["-m", "baregpu", "generate", *options, prompt], timeout=280)
        assert result.returncode == 0, result.stderr
        ours = json.loads(result.stdout)
        assert (ours["tokens"], ours["text"]) == expected
