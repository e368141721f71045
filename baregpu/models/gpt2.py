"""GPT-2."""

import functools
import math
from dataclasses import dataclass

from baregpu.core.dtypes import DType
from baregpu.models.decoder import Config, Network, Span
from baregpu.models.layers import Linear, Loader
from baregpu.models.settings import Settings
from baregpu.models.weights import Weights
from baregpu.nn.functional import layer_norm
from baregpu.tensor.creation import DeviceLike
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

    def load(self, weights: Weights, dtype: DType, device: DeviceLike) -> "GPT2":
        return GPT2(self, Loader(weights, dtype, device))


def gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class LayerNorm:
    def __init__(self, load: Loader, name: str, config: Config) -> None:
        self.weight, self.bias = load.vector(f"{name}.weight", config.width), load.vector(f"{name}.bias", config.width)
        self.epsilon = config.epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, x.shape[-1:], self.weight, self.bias, self.epsilon)


class Block:
    def __init__(self, load: Loader, name: str, number: int, config: GPT2Config) -> None:
        width, self.heads, self.number = config.width, config.heads, number
        linear = functools.partial(Linear, load, bias=True, transposed=not load.weights.is_gguf)
        self.attention_norm = LayerNorm(load, f"{name}.ln_1", config)
        self.attention_in = linear(f"{name}.attn.c_attn", width, 3 * width)
        self.attention_out = linear(f"{name}.attn.c_proj", width, width)
        self.mlp_norm = LayerNorm(load, f"{name}.ln_2", config)
        self.mlp_in = linear(f"{name}.mlp.c_fc", width, config.hidden)
        self.mlp_out = linear(f"{name}.mlp.c_proj", config.hidden, width)
        self.scale = config.head_size**-0.5 if config.scale_by_head_size else 1
        if config.scale_by_layer:
            self.scale /= number + 1

    def __call__(self, x: Tensor, span: Span) -> Tensor:
        parts = reshape(self.attention_in(self.attention_norm(x)), (x.shape[0], 3, self.heads, -1))
        x = x + self.attention_out(span.attend(self.number, parts[:, 0], parts[:, 1:], self.scale))
        return x + self.mlp_out(gelu(self.mlp_in(self.mlp_norm(x))))


class GPT2(Network):
    def __init__(self, config: GPT2Config, load: Loader) -> None:
        prefix = "transformer." if "transformer.wte.weight" in load.weights else ""
        self.token_embeddings = load.matrix(f"{prefix}wte.weight", config.vocabulary, config.width)
        self.position_embeddings = load.matrix(f"{prefix}wpe.weight", config.context, config.width)
        self.blocks = [Block(load, f"{prefix}h.{number}", number, config) for number in range(config.layers)]
        self.final_norm = LayerNorm(load, f"{prefix}ln_f", config)
        self.head = self.token_embeddings
        if not config.tied_embeddings:
            self.head = load.matrix("lm_head.weight", config.vocabulary, config.width)

    def __call__(self, span: Span) -> Tensor:
        x = self.token_embeddings.rows(span.tokens) + self.position_embeddings.rows(span.positions)
        for block in self.blocks:
            x = block(x, span)
        return self.head(self.final_norm(x[-1]))
