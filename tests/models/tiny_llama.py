"""Tiny models of the Llama family with random weights, as folders and as GGUF files, and the same in NumPy."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

from tests.models import tiny

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n[{{ message.role }}]{{ message.content | trim }}\n{% endfor %}\n"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": 257,
    "max_position_embeddings": 131_072,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "bos_token_id": 256,
    "eos_token_id": 256,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": {},
    "llama3": {"rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": False, "sliding_window": 4},
}


def make_weights(**settings):
    c, random = CONFIG | settings, np.random.default_rng(7)
    width, hidden = c["hidden_size"], c["intermediate_size"]
    queries, keys = c["num_attention_heads"] * c["head_dim"], c["num_key_value_heads"] * c["head_dim"]
    shapes = {"model.embed_tokens.weight": (c["vocab_size"], width), "model.norm.weight": (width,)}
    if not c["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (c["vocab_size"], width)
    inward = c.get("attention_bias") or c["model_type"] == "qwen2"
    for layer in (f"model.layers.{number}" for number in range(c["num_hidden_layers"])):
        shapes |= {f"{layer}.{norm}_layernorm.weight": (width,) for norm in ("input", "post_attention")}
        for name, shape, bias in [
            ("self_attn.q_proj", (queries, width), inward),
            ("self_attn.k_proj", (keys, width), inward),
            ("self_attn.v_proj", (keys, width), inward),
            ("self_attn.o_proj", (width, queries), c.get("attention_bias")),
            ("mlp.gate_proj", (hidden, width), c.get("mlp_bias")),
            ("mlp.up_proj", (hidden, width), c.get("mlp_bias")),
            ("mlp.down_proj", (width, hidden), c.get("mlp_bias")),
        ]:
            shapes |= {f"{layer}.{name}.weight": shape} | ({f"{layer}.{name}.bias": shape[:1]} if bias else {})
    # Small multiples of a power of two, which every float format holds exactly.
    unit = 1 / 64 if width <= 32 else 1 / 256
    return {
        name: (random.integers(-48, 49, shape) * (unit if len(shape) == 2 else 1 / 64)).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_model(folder, weights=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings, indent=1))
    save_file(make_weights(**settings) if weights is None else weights, folder / "model.safetensors")
    tiny.make_tokenizer().save(str(folder / "tokenizer.json"))
    tokenizer_config = {"chat_template": TEMPLATE, "bos_token": {"content": "<|endoftext|>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


def frequencies(c):
    plain = c["rope_theta"] ** -(np.arange(0, c["head_dim"], 2) / c["head_dim"])
    rope = c.get("rope_scaling") or {"factor": 1}
    if rope.get("rope_type") != "llama3":
        return plain / rope["factor"]
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    return plain * np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])


def logits(tokens, weights=None, **settings):
    c = CONFIG | settings
    w = {name: value.astype(np.float64) for name, value in (weights or make_weights(**settings)).items()}
    turn = np.exp(1j * np.outer(np.arange(len(tokens)), frequencies(c)))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + c["rms_norm_eps"]) * w[f"{name}.weight"]

    def dense(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def heads(x, name):
        split = dense(x, name).reshape(len(tokens), -1, c["head_dim"]).swapaxes(0, 1)
        return split.repeat(c["num_attention_heads"] // len(split), axis=0)

    def rotated(x):
        real, imaginary = np.split(x, 2, axis=-1)
        return (real + 1j * imaginary) * turn

    x = w["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{number}" for number in range(c["num_hidden_layers"])):
        q, k, v = (heads(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{each}_proj") for each in "qkv")
        scores = (rotated(q) @ rotated(k).conj().mT).real / c["head_dim"] ** 0.5
        scores = np.exp(np.where(np.tri(len(tokens), dtype=bool), scores - scores.max(-1, keepdims=True), -np.inf))
        mixed = scores / scores.sum(-1, keepdims=True) @ v
        x = x + dense(mixed.swapaxes(0, 1).reshape(len(tokens), -1), f"{layer}.self_attn.o_proj")
        gate, up = (
            dense(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{p}_proj") for p in ("gate", "up")
        )
        x = x + dense(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return w.get("lm_head.weight", w["model.embed_tokens.weight"]) @ norm(x[-1], "model.norm")


def greedy(prompt, count, weights=None, **settings):
    tokens = tiny.make_tokenizer().encode(prompt).ids
    for _ in range(count):
        tokens.append(int(logits(tokens, weights, **settings).argmax()))
    return tokens[-count:]


def write_gguf(path, weights=None, kind="F32", metadata=None, **settings):
    c, weights = CONFIG | settings, weights or make_weights(**settings)
    own = {
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c["intermediate_size"],
        "block_count": c["num_hidden_layers"],
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": c["head_dim"],
        "attention.value_length": c["head_dim"],
        "attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
        "rope.dimension_count": c["head_dim"],
        "rope.freq_base": float(c["rope_theta"]),
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c["num_hidden_layers"])
    tensors = {}
    for name, value in weights.items():
        if c["model_type"] == "llama" and (".q_proj" in name or ".k_proj" in name):
            value = value.reshape(-1, 2, c["head_dim"] // 2, *value.shape[1:]).swapaxes(1, 2).reshape(value.shape)
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = value
    if rope := c.get("rope_scaling"):
        if rope.get("rope_type") == "llama3":
            tensors["rope_freqs.weight"] = frequencies(c | {"rope_scaling": None}) / frequencies(c)
        else:
            own |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
    values = tiny.gguf_vocabulary() | {"tokenizer.chat_template": TEMPLATE}
    values |= {f"{c['model_type']}.{key}": value for key, value in own.items()}
    return tiny.save_gguf(path, c["model_type"], values | (metadata or {}), tensors, kind)
