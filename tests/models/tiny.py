"""A tiny GPT-2 with random weights in a folder or a GGUF file, and the same network in plain NumPy."""

import json

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 257,
    "n_positions": 80,
    "n_embd": 24,
    "n_layer": 2,
    "n_head": 3,
    "bos_token_id": 256,
    "eos_token_id": 256,
}


def make_weights():
    random, width = np.random.default_rng(5), CONFIG["n_embd"]
    shapes = {"wte.weight": (CONFIG["vocab_size"], width), "wpe.weight": (CONFIG["n_positions"], width)}
    layers = {"ln_f": (width,)}
    for number in range(CONFIG["n_layer"]):
        layers |= {
            f"h.{number}.ln_1": (width,),
            f"h.{number}.ln_2": (width,),
            f"h.{number}.attn.c_attn": (width, 3 * width),
            f"h.{number}.attn.c_proj": (width, width),
            f"h.{number}.mlp.c_fc": (width, 4 * width),
            f"h.{number}.mlp.c_proj": (4 * width, width),
        }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    # Multiples of 1/64 below 1, which every float format holds exactly.
    return {name: (random.integers(-48, 49, shape) / 64).astype(np.float32) for name, shape in shapes.items()}


def make_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: number for number, piece in enumerate([*alphabet, "<|endoftext|>"])}
    tokenizer = tokenizers.ByteLevelBPETokenizer(vocabulary, [])
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def write_model(folder, weights=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings, indent=1))
    save_file(make_weights() if weights is None else weights, folder / "model.safetensors")
    make_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def gguf_vocabulary():
    vocabulary = make_tokenizer().get_vocab()
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [gguf.TokenType.NORMAL.value] * 256 + [gguf.TokenType.CONTROL.value],
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.ggml.eos_token_id": 256,
    }


def save_gguf(path, architecture, metadata, tensors, kind="F32"):
    """Matrices get the type `kind`; those of bytes are taken to be in it already. A value of None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if value is not None:
            value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, value_type)
    for name, value in tensors.items():
        stored = gguf.GGMLQuantizationType[kind if value.ndim == 2 else "F32"]
        data = value if value.dtype == np.uint8 else gguf.quantize(np.ascontiguousarray(value, np.float32), stored)
        writer.add_tensor(name, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_gguf(path, kind="F32"):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, CONFIG["n_layer"])
    tensors = {
        names.get_name(name, try_suffixes=(".weight", ".bias")): value.T if name.startswith("h.") else value
        for name, value in make_weights().items()
    }
    metadata = {
        "gpt2.context_length": CONFIG["n_positions"],
        "gpt2.embedding_length": CONFIG["n_embd"],
        "gpt2.feed_forward_length": 4 * CONFIG["n_embd"],
        "gpt2.block_count": CONFIG["n_layer"],
        "gpt2.attention.head_count": CONFIG["n_head"],
        "gpt2.attention.layer_norm_epsilon": 1e-5,
    }
    return save_gguf(path, "gpt2", metadata | gguf_vocabulary(), tensors, kind)


def logits(weights, tokens, scale=lambda layer, size: size**-0.5):
    w = {name: value.astype(np.float64) for name, value in weights.items()}

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for layer in range(CONFIG["n_layer"]):
        mixed = dense(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        q, k, v = mixed.reshape(len(tokens), 3, CONFIG["n_head"], -1).transpose(1, 2, 0, 3)
        scores = np.where(np.tri(len(tokens), dtype=bool), q @ k.mT * scale(layer, q.shape[-1]), -np.inf)
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        heads = scores / scores.sum(-1, keepdims=True) @ v
        x = x + dense(heads.transpose(1, 0, 2).reshape(x.shape), f"h.{layer}.attn.c_proj")
        h = dense(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        x = x + dense(h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))), f"h.{layer}.mlp.c_proj")
    return w.get("lm_head.weight", w["wte.weight"]) @ norm(x[-1], "ln_f")


def greedy(prompt, count, weights=None, **options):
    tokens = make_tokenizer().encode(prompt).ids or [CONFIG["bos_token_id"]]
    for _ in range(count):
        tokens.append(int(logits(weights or make_weights(), tokens, **options).argmax()))
    return tokens[-count:]
