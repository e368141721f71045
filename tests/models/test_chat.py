"""Chat templates, and sampling."""

import json

import numpy as np
import pytest

import baregpu as bg
from baregpu.models import LanguageModel
from baregpu.models.files import ModelFiles
from baregpu.models.sampling import Sampler
from baregpu.models.source import ModelSource
from tests.models import tiny, tiny_llama

MESSAGES = [{"role": "user", "content": " {{ 1 + 1 }} é "}]


def rendered(path):
    return tiny.make_tokenizer().decode(ModelFiles(ModelSource(path)).encode(MESSAGES), skip_special_tokens=False)


def test_the_template_of_a_folder_and_of_a_gguf_file(tmp_path):
    for path in (tiny_llama.write_model(tmp_path), tiny_llama.write_gguf(tmp_path / "m.gguf")):
        assert rendered(path) == "<|endoftext|>[user]{{ 1 + 1 }} é\n[assistant]"


def test_named_templates_and_a_file_saved_on_windows(tmp_path):
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    (tiny_llama.write_model(tmp_path) / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    assert rendered(tmp_path) == "plain"
    template = "{% generation %}\n{{ messages[0].content | tojson }}\n{% endgeneration %}"
    (tmp_path / "chat_template.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    assert rendered(tmp_path) == '" {{ 1 + 1 }} é "\n'


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("", "makes no text"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 'x' * 10 ** 10 }}", "more than 512 MiB"),
        ("{{ 'x' | center(2000000000) }}", "more than 512 MiB"),
        ("{% for a in range(999) %}{% for b in range(20) %}{{ 'x' * 999 }}{% endfor %}{% endfor %}", "characters"),
        ("{{ " + "(" * 5000 + ")" * 5000 + " }}", "recursion"),
        ("x" * 300_000, "longer than the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_template_that_fails_is_named(tmp_path, template, cause):
    (tiny_llama.write_model(tmp_path) / "chat_template.jinja").write_text(template)
    with pytest.raises(bg.Error, match=rf"chat_template\.jinja: .*{cause}"):
        rendered(tmp_path)


def test_a_template_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("baregpu.models.chat.MAX_CPU_SECONDS", 1)
    template = "{% set many = range(99999) %}{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}"
    (tiny_llama.write_model(tmp_path) / "chat_template.jinja").write_text(template)
    with pytest.raises(bg.Error, match="computes for more than 1 s"):
        rendered(tmp_path)


def test_a_start_token_that_only_the_older_file_names(tmp_path):
    tiny_llama.write_model(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": tiny_llama.TEMPLATE}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"bos_token": "<|endoftext|>"}))
    assert rendered(tmp_path).startswith("<|endoftext|>[user]")


@pytest.mark.parametrize(("temperature", "top_p", "kept"), [(1, 1, 5), (1, 0.72, 3), (0.5, 0.8, 2), (3, 1e-9, 1)])
def test_draws_follow_the_nucleus(temperature, top_p, kept):
    chances, draws = np.array([0.2, 0.05, 0.45, 0.18, 0.12]), 600
    logits, sampler = bg.asarray(np.log(chances, dtype=np.float32), device="cpu"), Sampler(temperature, top_p, seed=2)
    counts = np.bincount([sampler.choose(logits, None) for _ in range(draws)], minlength=5)
    expected = np.where(chances >= np.sort(chances)[-kept], chances ** (1 / temperature), 0)
    expected /= expected.sum()
    assert np.all(np.abs(counts - draws * expected) <= 4 * np.sqrt(draws * expected * (1 - expected)))


def test_a_seed_gives_the_same_tokens_on_every_engine(engine, tmp_path):
    def sample(model, seed, temperature=2):
        return list(model.generate_tokens([1, 2, 3], max_tokens=8, temperature=temperature, top_p=0.7, seed=seed))

    here, on_cpu = (LanguageModel.from_pretrained(tiny_llama.write_model(tmp_path), device=d) for d in (engine, "cpu"))
    assert sample(here, 5) == sample(on_cpu, 5) != sample(on_cpu, 6)
    assert sample(here, None, temperature=1e-300) == sample(on_cpu, None, temperature=0)
