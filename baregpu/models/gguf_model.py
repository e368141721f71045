"""A GGUF file, under the names that transformers gives to settings and tensors."""

import re
from typing import Any

import numpy as np
from gguf import MODEL_ARCH, get_tensor_name_map

from baregpu.core.errors import Error
from baregpu.models.gguf_header import read_header
from baregpu.models.settings import Settings
from baregpu.models.source import ModelSource
from baregpu.models.weights import Entry, Weights
from baregpu.tensor.tensor import Array

ARCHITECTURES = {"gpt2": MODEL_ARCH.GPT2, "llama": MODEL_ARCH.LLAMA, "qwen2": MODEL_ARCH.QWEN2}
SPELLINGS = {
    "context_length": ("max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "block_count": ("num_hidden_layers", "n_layer"),
    "expert_count": ("num_local_experts",),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.layer_norm_epsilon": ("layer_norm_epsilon",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.sliding_window": ("sliding_window",),
    "rope.dimension_count": ("rotary_dim",),
    "rope.freq_base": ("rope_theta",),
}
_PART = re.compile(r"(.*)-\d{5}(-of-\d{5}\.gguf)")
_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


class GgufModel:
    def __init__(self, source: ModelSource, file: str) -> None:
        self._source = source
        path = source.require(file)
        self._values, self._entries = read_header(path)
        self.metadata = Settings(path, self._values)
        """Under the file's own names."""
        if self.metadata.get("split.count", 0, lambda count: type(count) is int, "a number") > 1:
            self._join_parts(file)
        self.architecture = self.metadata.choice("general.architecture", None, ARCHITECTURES)

    def _join_parts(self, file: str) -> None:
        """As llama-gguf-split makes them: the first has the metadata."""
        match = _PART.fullmatch(file)
        if match is None:
            raise self.metadata.error("it is one part of a model, and must keep its name, NAME-00001-of-0000N.gguf")
        for number in range(self.metadata.size("split.count"), 0, -1):
            values, entries = read_header(self._source.require(f"{match[1]}-{number:05}{match[2]}"))
            self._values |= values
            self._entries |= entries

    def settings(self) -> Settings:
        metadata, prefix = self.metadata, self.architecture
        if "token_embd.weight" not in self._entries:
            raise metadata.error("it has no token_embd.weight, and so is no language model")
        metadata.get(f"{prefix}.attention.causal", True, lambda causal: causal is True, "true")
        metadata.get(f"{prefix}.attention.scale", 0, lambda scale: scale == 0, "0, which stands for the usual scale")
        metadata.get(f"{prefix}.rope.scaling.attn_factor", 1, lambda factor: factor == 1, "1")
        implied: dict[str, Any] = {
            "model_type": self.architecture,
            "vocab_size": max(self._entries["token_embd.weight"].shape[:1], default=0),
            "tie_word_embeddings": "output.weight" not in self._entries,
            "attention_bias": "blk.0.attn_q.bias" in self._entries,
            "attention_out_bias": "blk.0.attn_output.bias" in self._entries,
            "mlp_bias": "blk.0.ffn_up.bias" in self._entries,
            "bos_token_id": list(metadata.tokens("tokenizer.ggml.bos_token_id")),
            "eos_token_id": [],  # the tokenizer knows more of them
        }
        if metadata.choice(f"{prefix}.rope.scaling.type", "linear", ("none", "linear")) == "linear":
            older = metadata.number(f"{prefix}.rope.scale_linear", 0)
            factor = metadata.number(f"{prefix}.rope.scaling.factor", older) or 1
            implied["rope_scaling"] = {"rope_type": "linear", "factor": factor}
        spelling = {name: f"{prefix}.{key}" for key, names in SPELLINGS.items() for name in names}
        own = {key: value for key, value in self._values.items() if key.startswith(f"{prefix}.")}
        return Settings(metadata.path, own | implied, spelling)

    def weights(self, head_size: int) -> Weights:
        return _GgufWeights(self._source, self._entries, self.architecture, head_size)


class _GgufWeights(Weights):
    is_gguf = True

    def __init__(self, source: ModelSource, entries: dict[str, Entry], architecture: str, head_size: int) -> None:
        super().__init__(source, entries)
        self._names = get_tensor_name_map(ARCHITECTURES[architecture], 1)
        self._pair_order = np.arange(head_size).reshape(-1, 2).T.reshape(-1) if architecture == "llama" else None

    def stored_name(self, name: str) -> str:
        layer = _LAYER.search(name)
        found = self._names.get_name(_LAYER.sub("0", name), try_suffixes=(".weight", ".bias"))
        return name if found is None else _LAYER.sub(layer[0], found) if layer else found

    def check_used(self) -> None:
        """The metadata does not tell of every part, so a tensor that is left over means another model."""
        for name, entry in self._entries.items():
            if name not in self._used:
                raise Error(f"{entry.path} has {name!r:.80}, for which its architecture and metadata leave no place")

    def row_order(self, name: str) -> Array | None:
        """llama.cpp rotates neighbours in its `llama`, and transformers the two halves of a head."""
        return self._pair_order if ".q_proj." in name or ".k_proj." in name else None
