"""The Llama family against plain NumPy, through the public API."""

import json

import numpy as np
import pytest

import baregpu as bg
from baregpu.models import LanguageModel
from tests.machines import run_python
from tests.models import tiny, tiny_llama

TOKENS = np.random.default_rng(1).integers(0, 256, 600).tolist()


def load(path, device="cpu", **options):
    return LanguageModel.from_pretrained(path, device=device, **options)


def check(model, tokens, **settings):
    np.testing.assert_allclose(model.logits(tokens).numpy(), tiny_llama.logits(tokens, **settings), atol=2e-4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(tiny_llama.write_model(tmp_path_factory.mktemp("llama")))


@pytest.mark.parametrize("variant", tiny_llama.VARIANTS)
def test_each_variant_from_both_formats(tmp_path, variant):
    settings = tiny_llama.VARIANTS[variant]
    for path in (tiny_llama.write_model(tmp_path, **settings), tiny_llama.write_gguf(tmp_path / "m.gguf", **settings)):
        model = load(path)
        for length in (40, 41):
            check(model, TOKENS[:length], **settings)


def test_a_prompt_and_single_tokens_on_each_engine(engine, tmp_path):
    model = load(tiny_llama.write_model(tmp_path), engine)
    for length in (40, 41, 42):
        check(model, TOKENS[:length])


def test_rope_in_the_spelling_of_transformers_5(tmp_path):
    parameters = tiny_llama.LLAMA3 | {"rope_theta": 500.0}
    model = load(tiny_llama.write_model(tmp_path, rope_theta=None, rope_parameters=parameters))
    check(model, TOKENS[:40], rope_scaling=tiny_llama.LLAMA3)


def test_bfloat16_rounds_only_the_cache_of_exact_weights(tmp_path):
    logits = load(tiny_llama.write_model(tmp_path), dtype=bg.bfloat16).logits(TOKENS[:9])
    assert logits.dtype is bg.float32
    np.testing.assert_allclose(logits.numpy(), tiny_llama.logits(TOKENS[:9]), atol=0.1)


def test_the_cache_is_as_long_as_the_text_needs_and_keeps_its_contents_as_it_grows(tmp_path):
    model = load(tiny_llama.write_model(tmp_path))
    assert model.context_length == 131_072
    for length, capacity in ((256, 256), (257, 512)):
        check(model, TOKENS[:length])
        assert model._decoder.cache.capacity == capacity
    next(model.generate_tokens(TOKENS[:3], max_tokens=100_000))
    assert model._decoder.cache.capacity == 1024


def test_texts_that_take_turns_do_not_disturb_each_other(model):
    prompts = ["a shared start, then this", "a shared start, and that"]
    streams = [model.generate_tokens(model.encode(prompt), max_tokens=5) for prompt in prompts]
    results = zip(*zip(*streams, strict=True), strict=True)
    assert [list(tokens) for tokens in results] == [tiny_llama.greedy(prompt, 5) for prompt in prompts]


def test_text_whole_and_streamed(model):
    expected = tiny.make_tokenizer().decode(tiny_llama.greedy("né", 30))
    assert model.generate("né", max_tokens=30) == "".join(model.stream("né", max_tokens=30)) == expected


def test_any_end_token_of_generation_config_stops_the_text(tmp_path):
    expected = tiny_llama.greedy("abc", 8)
    (tiny_llama.write_model(tmp_path) / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [256, expected[3]]})
    )
    model = load(tmp_path)
    assert list(model.generate_tokens(model.encode("abc"))) == expected[: expected.index(expected[3]) + 1]


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mistral", "sliding_window": 8},
        {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1},
    ],
)
def test_a_sliding_window_serves_texts_that_fit_in_it(tmp_path, settings):
    model = load(tiny_llama.write_model(tmp_path, **settings))
    assert model.context_length == 8
    with pytest.raises(bg.Error, match=r"9 tokens.*sliding_window is not supported"):
        model.generate("123456789")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_type 'yarn' is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "type 'dynamic' is not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type 'longrope' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4}}, "low_freq_factor is missing"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor must be"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config is not supported"),
        ({"num_key_value_heads": 3}, "must be a multiple of num_key_value_heads"),
        ({"head_dim": 15}, "head_dim must be even"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 1 << 24}, "lack 'model.layers.2.input_layernorm.weight'"),
        ({"model_type": "gemma"}, "architecture 'gemma' is not supported"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, settings, cause):
    with pytest.raises(bg.Error, match=cause):
        load(tiny_llama.write_model(tmp_path, tiny_llama.make_weights(), **settings))


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda model: model.stream("a", max_tokens=-1), ValueError, "max_tokens"),
        (lambda model: model.stream("a", temperature=float("nan")), ValueError, "temperature"),
        (lambda model: model.stream("a", top_p=0), ValueError, "top_p"),
        (lambda model: model.stream("a", seed=-1), ValueError, "seed"),
        (lambda model: model.stream(["a"]), TypeError, "a prompt is"),
        (lambda model: model.stream([]), ValueError, "at least one message"),
        (lambda model: model.generate_tokens([257]), ValueError, "token 257 is outside"),
        (lambda model: model.logits([]), ValueError, "at least one token"),
        (lambda model: load("anything", dtype=bg.int8), TypeError, "dtype must be"),
    ],
)
def test_bad_arguments_raise_at_the_call(model, call, kind, cause):
    with pytest.raises(kind, match=cause):
        call(model)


def test_the_extra_is_imported_only_when_a_model_is_named():
    source = """
        import sys
        import baregpu as bg
        sys.modules["gguf"] = None
        assert not {"tokenizers", "jinja2", "huggingface_hub"} & set(sys.modules)
        try:
            bg.models.LanguageModel
        except bg.Error as error:
            print(error)
    """
    assert "needs the package gguf; install baregpu with its `models` extra" in run_python(source)
