"""GPT-2."""

import math
from dataclasses import dataclass

from baregpu.models.decoder import Block, Config, Network, Span
from baregpu.models.layers import Linear, Loader, PartialLinear, Table
from baregpu.models.settings import Settings
from baregpu.models.shares import scaled
from baregpu.nn.functional import layer_norm
from baregpu.tensor.elementwise import tanh
from baregpu.tensor.manipulation import reshape
from baregpu.tensor.tensor import Tensor

TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
END_OF_TEXT = 50256


@dataclass(frozen=True)
class GPT2Config(Config):
    scale_by_head_size: bool
    scale_by_layer: bool

    @classmethod
    def read(cls, settings: Settings) -> "GPT2Config":
        """What the file leaves out has transformers' default."""
        settings.choice("activation_function", TANH_GELUS[0], TANH_GELUS)
        width, heads = settings.size("n_embd", 768), settings.size("n_head", 12)
        settings.check_multiple("n_embd", width, "n_head", heads)
        return cls(
            vocabulary=settings.size("vocab_size", 50257),
            context=settings.size("n_positions", 1024),
            sliding=False,
            width=width,
            hidden=settings.size("n_inner", 4 * width),
            layers=settings.size("n_layer", 12),
            heads=heads,
            key_heads=heads,
            head_size=width // heads,
            epsilon=settings.number("layer_norm_epsilon", 1e-5, below=1),
            tied_embeddings=settings.flag("tie_word_embeddings", True),
            start_tokens=settings.tokens("bos_token_id", END_OF_TEXT),
            end_tokens=settings.tokens("eos_token_id", END_OF_TEXT),
            scale_by_head_size=settings.flag("scale_attn_weights", True),
            scale_by_layer=settings.flag("scale_attn_by_inverse_layer_idx", False),
        )

    def load(self, load: Loader) -> "GPT2":
        return GPT2(self, load)


def gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class LayerNorm:
    def __init__(self, load: Loader, name: str, config: Config) -> None:
        self.weight, self.bias = load.vector(f"{name}.weight", config.width), load.vector(f"{name}.bias", config.width)
        self.epsilon = config.epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, x.shape[-1:], self.weight, self.bias, self.epsilon)


class GPT2Block(Block):
    def __init__(self, load: Loader, name: str, number: int, config: GPT2Config) -> None:
        width, hidden, turned, self.number = config.width, config.hidden, not load.weights.is_gguf, number
        self.heads, self.hidden = config.heads_of(load.share), load.hidden_units(f"{name}.mlp.c_proj", hidden)
        thirds = [scaled(self.heads.queries, config.head_size, third * width) for third in range(3)]
        self.attention_norm = LayerNorm(load, f"{name}.ln_1", config)
        self.attention_in = Linear(load, f"{name}.attn.c_attn", (3 * width, width), thirds, True, turned)
        self.attention_out = PartialLinear(load, f"{name}.attn.c_proj", (width, width), thirds[0], True, turned)
        self.mlp_norm = LayerNorm(load, f"{name}.ln_2", config)
        self.mlp_in = Linear(load, f"{name}.mlp.c_fc", (hidden, width), [self.hidden], True, turned)
        self.mlp_out = PartialLinear(load, f"{name}.mlp.c_proj", (width, hidden), self.hidden, True, turned)
        self.scale = config.head_size**-0.5 if config.scale_by_head_size else 1
        if config.scale_by_layer:
            self.scale /= number + 1

    def attend(self, x: Tensor, span: Span) -> Tensor:
        parts = reshape(self.attention_in(self.attention_norm(x)), (x.shape[0], 3, len(self.heads.queries), -1))
        return self.attention_out(span.attend(self.number, parts[:, 0], parts[:, 1:], self.scale))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.mlp_out(gelu(self.mlp_in(self.mlp_norm(x))))


class GPT2(Network):
    def __init__(self, config: GPT2Config, load: Loader) -> None:
        self.config, self.prefix = config, "transformer." if "transformer.wte.weight" in load.weights else ""
        self.token_embeddings = Table(load, f"{self.prefix}wte.weight", config.vocabulary, config.width)
        self.position_embeddings = Table(load, f"{self.prefix}wpe.weight", config.context, config.width)
        self.final_norm = LayerNorm(load, f"{self.prefix}ln_f", config)
        self.head = self.token_embeddings
        if not config.tied_embeddings:
            self.head = Table(load, "lm_head.weight", config.vocabulary, config.width)

    def load_block(self, load: Loader, number: int) -> Block:
        return GPT2Block(load, f"{self.prefix}h.{number}", number, self.config)

    def embed(self, span: Span) -> Tensor:
        return self.token_embeddings.rows(span.tokens) + self.position_embeddings.rows(span.positions)
