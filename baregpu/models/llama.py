"""The Llama family: Llama 2 and 3, SmolLM, Mistral and Qwen2."""

from dataclasses import dataclass

from baregpu.core.dtypes import DType, float32
from baregpu.models.decoder import Config, Network, Span
from baregpu.models.layers import Linear, Loader
from baregpu.models.rope import Rotation, read_frequencies
from baregpu.models.settings import Settings
from baregpu.models.weights import Weights
from baregpu.nn.functional import rms_norm, silu
from baregpu.tensor.creation import DeviceLike, asarray, astype
from baregpu.tensor.manipulation import concat, reshape
from baregpu.tensor.tensor import Array, Tensor

CONTEXTS = {"llama": 2048, "mistral": 131_072, "qwen2": 32_768}
"""Each architecture, and transformers' default for max_position_embeddings."""
DEFAULT_WINDOW = 4096
QWEN2_FULL_LAYERS = 28
FREQUENCY_DIVISORS = "rope_freqs.weight"
"""How a GGUF file holds Llama 3's scaling."""


@dataclass(frozen=True)
class LlamaConfig(Config):
    attention_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    frequencies: Array

    @classmethod
    def read(cls, settings: Settings) -> "LlamaConfig":
        family = settings.text("model_type")
        settings.choice("hidden_act", "silu", ("silu", "swish"))
        settings.get("num_local_experts", 0, lambda count: count == 0, "0, as mixtures of experts are not supported")
        width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        key_heads, layers = settings.size("num_key_value_heads", heads), settings.size("num_hidden_layers")
        settings.check_multiple("num_attention_heads", heads, "num_key_value_heads", key_heads)
        if "head_dim" not in settings:
            settings.check_multiple("hidden_size", width, "num_attention_heads", heads)
        head_size = settings.size("head_dim", width // heads)
        context = settings.size("max_position_embeddings", CONTEXTS[family])
        window = _window(settings, family, layers) or context
        llama_bias = family == "llama" and settings.flag("attention_bias", False)
        return cls(
            vocabulary=settings.size("vocab_size"),
            context=min(context, window),
            sliding=window < context,
            width=width,
            hidden=settings.size("intermediate_size"),
            layers=layers,
            heads=heads,
            key_heads=key_heads,
            head_size=head_size,
            epsilon=settings.number("rms_norm_eps", 1e-6, below=1),
            tied_embeddings=settings.flag("tie_word_embeddings", False),
            start_tokens=settings.tokens("bos_token_id", None if family == "qwen2" else 1),
            end_tokens=settings.tokens("eos_token_id", None if family == "qwen2" else 2),
            attention_bias=llama_bias or family == "qwen2",
            attention_out_bias=llama_bias and settings.flag("attention_out_bias", True),
            mlp_bias=family == "llama" and settings.flag("mlp_bias", False),
            frequencies=read_frequencies(settings, head_size),
        )

    def load(self, weights: Weights, dtype: DType, device: DeviceLike) -> "Llama":
        return Llama(self, Loader(weights, dtype, device))


def _window(settings: Settings, family: str, layers: int) -> int | None:
    """Up to this length, a sliding window hides nothing."""
    if family == "qwen2":
        first = settings.number("max_window_layers", QWEN2_FULL_LAYERS)
        kinds = settings.items("layer_types", str, ["sliding_attention"] if first < layers else [])
        if not settings.flag("use_sliding_window", False) or "sliding_attention" not in kinds:
            return None
    elif family == "llama":
        return int(settings.number("sliding_window", 0)) or None
    return None if settings.is_null("sliding_window") else settings.size("sliding_window", DEFAULT_WINDOW)


class Norm:
    def __init__(self, load: Loader, name: str, config: Config) -> None:
        self.weight, self.epsilon = load.vector(f"{name}.weight", config.width), config.epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, x.shape[-1:], astype(self.weight, float32), self.epsilon)


class Block:
    def __init__(self, load: Loader, name: str, number: int, config: LlamaConfig) -> None:
        width, hidden, self.head_size, self.number = config.width, config.hidden, config.head_size, number
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        self.attention_norm = Norm(load, f"{name}.input_layernorm", config)
        self.query = Linear(load, f"{name}.self_attn.q_proj", width, queries, config.attention_bias)
        self.key = Linear(load, f"{name}.self_attn.k_proj", width, keys, config.attention_bias)
        self.value = Linear(load, f"{name}.self_attn.v_proj", width, keys, config.attention_bias)
        self.attention_out = Linear(load, f"{name}.self_attn.o_proj", queries, width, config.attention_out_bias)
        self.mlp_norm = Norm(load, f"{name}.post_attention_layernorm", config)
        self.gate = Linear(load, f"{name}.mlp.gate_proj", width, hidden, config.mlp_bias)
        self.up = Linear(load, f"{name}.mlp.up_proj", width, hidden, config.mlp_bias)
        self.down = Linear(load, f"{name}.mlp.down_proj", hidden, width, config.mlp_bias)

    def __call__(self, x: Tensor, span: Span, rotate: Rotation) -> Tensor:
        x = x + self.attention_out(self.attend(self.attention_norm(x), span, rotate))
        normed = self.mlp_norm(x)
        return x + self.down(silu(self.gate(normed)) * self.up(normed))

    def attend(self, x: Tensor, span: Span, rotate: Rotation) -> Tensor:
        shape = (x.shape[0], -1, self.head_size)
        queries, keys, values = (reshape(layer(x), shape) for layer in (self.query, self.key, self.value))
        pairs = concat([rotate(keys)[:, None], values[:, None]], axis=1)
        return span.attend(self.number, rotate(queries), pairs, self.head_size**-0.5)


class Llama(Network):
    def __init__(self, config: LlamaConfig, load: Loader) -> None:
        prefix = "" if "embed_tokens.weight" in load.weights else "model."
        frequencies = config.frequencies
        if FREQUENCY_DIVISORS in load.weights:
            frequencies = frequencies / load.weights.read(FREQUENCY_DIVISORS, frequencies.shape)
        self.frequencies = asarray(frequencies, dtype=float32, device=load.device)
        self.embeddings = load.matrix(f"{prefix}embed_tokens.weight", config.vocabulary, config.width)
        self.blocks = [Block(load, f"{prefix}layers.{number}", number, config) for number in range(config.layers)]
        self.final_norm = Norm(load, f"{prefix}norm", config)
        self.head = self.embeddings
        if not config.tied_embeddings:
            self.head = load.matrix("lm_head.weight", config.vocabulary, config.width)

    def __call__(self, span: Span) -> Tensor:
        x, rotate = self.embeddings.rows(span.tokens), Rotation.at(span.positions, self.frequencies)
        for block in self.blocks:
            x = block(x, span, rotate)
        return self.head(self.final_norm(x[-1]))
