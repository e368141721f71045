"""The Llama family: Llama 2 and 3, SmolLM, Mistral and Qwen2."""

from dataclasses import dataclass

from baregpu.core.dtypes import float32
from baregpu.models.decoder import Block, Config, Network, Span
from baregpu.models.layers import Linear, Loader, PartialLinear, Table
from baregpu.models.rope import Rotation, read_frequencies
from baregpu.models.settings import Settings
from baregpu.models.shares import scaled
from baregpu.nn.functional import rms_norm, silu
from baregpu.tensor.creation import asarray, astype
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

    def load(self, load: Loader) -> "Llama":
        return Llama(self, load)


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


class LlamaBlock(Block):
    def __init__(self, load: Loader, name: str, number: int, config: LlamaConfig, frequencies: Tensor) -> None:
        self.number, self.frequencies, self.head_size = number, frequencies, config.head_size
        width, hidden, bias = config.width, config.hidden, config.attention_bias
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        self.heads, self.hidden = config.heads_of(load.share), load.hidden_units(f"{name}.mlp.down_proj", hidden)
        own_queries, own_keys = (scaled(heads, config.head_size) for heads in self.heads)
        self.attention_norm = Norm(load, f"{name}.input_layernorm", config)
        self.query = Linear(load, f"{name}.self_attn.q_proj", (queries, width), [own_queries], bias)
        self.key = Linear(load, f"{name}.self_attn.k_proj", (keys, width), [own_keys], bias)
        self.value = Linear(load, f"{name}.self_attn.v_proj", (keys, width), [own_keys], bias)
        self.attention_out = PartialLinear(
            load, f"{name}.self_attn.o_proj", (width, queries), own_queries, config.attention_out_bias
        )
        self.mlp_norm = Norm(load, f"{name}.post_attention_layernorm", config)
        self.gate = Linear(load, f"{name}.mlp.gate_proj", (hidden, width), [self.hidden], config.mlp_bias)
        self.up = Linear(load, f"{name}.mlp.up_proj", (hidden, width), [self.hidden], config.mlp_bias)
        self.down = PartialLinear(load, f"{name}.mlp.down_proj", (width, hidden), self.hidden, config.mlp_bias)

    def attend(self, x: Tensor, span: Span) -> Tensor:
        normed, rotate = self.attention_norm(x), Rotation.at(span.positions, self.frequencies)
        shape = (x.shape[0], -1, self.head_size)
        queries, keys, values = (reshape(layer(normed), shape) for layer in (self.query, self.key, self.value))
        pairs = concat([rotate(keys)[:, None], values[:, None]], axis=1)
        return self.attention_out(span.attend(self.number, rotate(queries), pairs, self.head_size**-0.5))

    def feed_forward(self, x: Tensor) -> Tensor:
        normed = self.mlp_norm(x)
        return self.down(silu(self.gate(normed)) * self.up(normed))


class Llama(Network):
    def __init__(self, config: LlamaConfig, load: Loader) -> None:
        self.config, self.prefix = config, "" if "embed_tokens.weight" in load.weights else "model."
        frequencies = config.frequencies
        if FREQUENCY_DIVISORS in load.weights:
            frequencies = frequencies / load.weights.read(FREQUENCY_DIVISORS, frequencies.shape)
        self.frequencies = asarray(frequencies, dtype=float32, device=load.device)
        self.embeddings = Table(load, f"{self.prefix}embed_tokens.weight", config.vocabulary, config.width)
        self.final_norm = Norm(load, f"{self.prefix}norm", config)
        self.head = self.embeddings
        if not config.tied_embeddings:
            self.head = Table(load, "lm_head.weight", config.vocabulary, config.width)

    def load_block(self, load: Loader, number: int) -> Block:
        return LlamaBlock(load, f"{self.prefix}layers.{number}", number, self.config, self.frequencies)

    def embed(self, span: Span) -> Tensor:
        return self.embeddings.rows(span.tokens)
