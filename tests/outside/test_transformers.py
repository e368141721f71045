"""transformers, on PyTorch in float32, is the reference for generated text."""

import json

import numpy as np
import pytest
import torch
import transformers

from baregpu.models import LanguageModel
from tests.machines import ENGINES, ROOT, run_command
from tests.models import tiny, tiny_llama

RECORDED = json.loads((ROOT / "tests/models/greedy_tokens.json").read_text())


def reference(name, prompt, count, chat=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = tokenizer(prompt, return_tensors="pt")
    if chat:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, inputs.input_ids.shape[1] :]
    return tokens.tolist(), tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: f"{case['model']}-{len(case['prompt'])}")
def test_the_recorded_tokens_are_transformers(case):
    assert reference(case["model"], case["prompt"], 12, case["chat"]) == (case["tokens"], case["text"])


@pytest.mark.parametrize("name", sorted({case["model"] for case in RECORDED}))
def test_a_long_text(name):
    prompt = " ".join(f"{n} squared is {n * n}." for n in range(1, 25))
    expected = reference(name, prompt, 48)
    for device in ENGINES:
        options = [f"--model={name}", f"--device={device}", "--max-tokens=48", "--json"]
        result = run_command(["-m", "baregpu", "generate", *options, prompt], timeout=280)
        assert result.returncode == 0, result.stderr
        ours = json.loads(result.stdout)
        assert (ours["tokens"], ours["text"]) == expected


@pytest.mark.parametrize("variant", tiny_llama.VARIANTS)
def test_tiny_models_in_the_old_spelling_and_as_transformers_saves_them(tmp_path, variant):
    folder, saved = tiny_llama.write_model(tmp_path / "old", **tiny_llama.VARIANTS[variant]), tmp_path / "new"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs.save_pretrained(saved, max_shard_size="50KB")
    tiny.make_tokenizer().save(str(saved / "tokenizer.json"))
    tokens = np.random.default_rng(2).integers(0, 256, 100).tolist()
    expected = theirs(torch.tensor([tokens])).logits[0].detach().numpy()
    for path in (folder, saved):
        ours = LanguageModel.from_pretrained(path, device="cpu")
        for length in (99, 100):
            np.testing.assert_allclose(ours.logits(tokens[:length]).numpy(), expected[length - 1], atol=2e-4)
