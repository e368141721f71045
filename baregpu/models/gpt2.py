"""GPT-2, with a cache of keys and values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baregpu.core.dtypes import DType, float32
from baregpu.core.errors import Error
from baregpu.models.source import read_json
from baregpu.models.weights import Weights
from baregpu.nn.functional import embedding, layer_norm, linear, softmax
from baregpu.tensor.creation import DeviceLike, arange, asarray, astype, zeros
from baregpu.tensor.elementwise import tanh, where
from baregpu.tensor.manipulation import permute_dims, reshape
from baregpu.tensor.tensor import Tensor

MAX_SETTING = 1 << 24
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")

Load = Callable[..., Tensor]


@dataclass(frozen=True)
class Config:
    vocabulary: int
    context: int
    width: int
    hidden: int
    layers: int
    heads: int
    epsilon: float
    scale_by_head_size: bool
    scale_by_layer: bool
    tied_embeddings: bool
    start_token: int | None
    end_tokens: tuple[int, ...]

    @classmethod
    def read(cls, path: Path) -> "Config":
        """What the file leaves out has the default of transformers' GPT2Config."""
        settings = read_json(path)
        if settings.get("model_type") != "gpt2":
            raise Error(f"{path}: the architecture {settings.get('model_type')!r} is not supported, only 'gpt2'")
        if settings.get("activation_function", TANH_GELUS[0]) not in TANH_GELUS:
            raise Error(f"{path}: activation_function {settings['activation_function']!r} is not one of {TANH_GELUS}")

        def setting(name: str, default: Any, valid: Callable[[Any], bool], wanted: str) -> Any:
            value = default if settings.get(name) is None else settings[name]
            if not valid(value):
                raise Error(f"{path}: {name} must be {wanted}, not {value!r:.80}")
            return value

        def size(name: str, default: int) -> int:
            return int(
                setting(name, default, lambda n: type(n) is int and 0 < n <= MAX_SETTING, "an integer, 1 to 2^24")
            )

        def flag(name: str, default: bool) -> bool:
            return bool(setting(name, default, lambda value: isinstance(value, bool), "true or false"))

        def tokens(name: str) -> tuple[int, ...]:
            value = settings.get(name, 50256)
            found = value if isinstance(value, list) else [] if value is None else [value]
            setting(name, None, lambda _: all(type(token) is int for token in found), "a token's number")
            return tuple(found)

        width, heads = size("n_embd", 768), size("n_head", 12)
        if width % heads:
            raise Error(f"{path}: n_embd ({width}) must be a multiple of n_head ({heads})")
        return cls(
            vocabulary=size("vocab_size", 50257),
            context=size("n_positions", 1024),
            width=width,
            hidden=size("n_inner", 4 * width),
            layers=size("n_layer", 12),
            heads=heads,
            epsilon=setting("layer_norm_epsilon", 1e-5, lambda e: type(e) in (int, float) and 0 <= e < 1, "below 1"),
            scale_by_head_size=flag("scale_attn_weights", True),
            scale_by_layer=flag("scale_attn_by_inverse_layer_idx", False),
            tied_embeddings=flag("tie_word_embeddings", True),
            start_token=next(iter(tokens("bos_token_id")), None),
            end_tokens=tokens("eos_token_id"),
        )


def gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class Linear:
    def __init__(self, load: Load, name: str, inputs: int, outputs: int) -> None:
        # The file holds [inputs, outputs]; the other way round, a matrix-vector product reads whole rows.
        self.weight = load(f"{name}.weight", inputs, outputs, transposed=True)
        self.bias = load(f"{name}.bias", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class LayerNorm:
    def __init__(self, load: Load, name: str, config: Config) -> None:
        self.weight, self.bias = load(f"{name}.weight", config.width), load(f"{name}.bias", config.width)
        self.epsilon = config.epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, x.shape[-1:], self.weight, self.bias, self.epsilon)


class Block:
    def __init__(self, load: Load, number: int, config: Config, cache_length: int) -> None:
        name, width, self.heads = f"h.{number}", config.width, config.heads
        self.attention_norm = LayerNorm(load, f"{name}.ln_1", config)
        self.attention_in = Linear(load, f"{name}.attn.c_attn", width, 3 * width)
        self.attention_out = Linear(load, f"{name}.attn.c_proj", width, width)
        self.mlp_norm = LayerNorm(load, f"{name}.ln_2", config)
        self.mlp_in = Linear(load, f"{name}.mlp.c_fc", width, config.hidden)
        self.mlp_out = Linear(load, f"{name}.mlp.c_proj", config.hidden, width)
        head_size, like = width // config.heads, self.mlp_out.weight
        self.scale = (head_size**-0.5 if config.scale_by_head_size else 1) / (
            number + 1 if config.scale_by_layer else 1
        )
        self.cache = zeros((2, config.heads, cache_length, head_size), dtype=like.dtype, device=like.device)

    def __call__(self, x: Tensor, start: int, visible: Tensor | None) -> Tensor:
        x = x + self.attention_out(self.attend(self.attention_norm(x), start, visible))
        return x + self.mlp_out(gelu(self.mlp_in(self.mlp_norm(x))))

    def attend(self, x: Tensor, start: int, visible: Tensor | None) -> Tensor:
        count, width = x.shape
        parts = permute_dims(reshape(self.attention_in(x), (count, 3, self.heads, -1)), (1, 2, 0, 3))
        self.cache[:, :, start : start + count] = parts[1:]
        keys, values = self.cache[:, :, : start + count]
        scores = parts[0] @ keys.mT * self.scale
        if visible is not None:
            scores = where(visible, scores, -math.inf)
        return reshape(permute_dims(softmax(scores, -1) @ values, (1, 0, 2)), (count, width))


class GPT2:
    """Weights and cache are kept in `dtype`; the arithmetic is float32."""

    def __init__(self, config: Config, weights: Weights, dtype: DType, device: DeviceLike, cache_length: int) -> None:
        prefix = "transformer." if "transformer.wte.weight" in weights else ""

        def load(name: str, *shape: int, transposed: bool = False) -> Tensor:
            array = weights.read(name if name.startswith("lm_head") else prefix + name, shape)
            return asarray(array.T if transposed else array, dtype=dtype, device=device)

        self.config = config
        self.token_embeddings = load("wte.weight", config.vocabulary, config.width)
        self.position_embeddings = load("wpe.weight", config.context, config.width)
        self.blocks = [Block(load, number, config, cache_length) for number in range(config.layers)]
        self.final_norm = LayerNorm(load, "ln_f", config)
        self.head = self.token_embeddings
        if not config.tied_embeddings:
            self.head = load("lm_head.weight", config.vocabulary, config.width)

    def __call__(self, tokens: Tensor, start: int) -> Tensor:
        """The logits of the token after `tokens`, which follow `start` tokens that are in the cache."""
        count = tokens.shape[0]
        positions = arange(start, start + count, device=tokens.device)
        x = astype(embedding(tokens, self.token_embeddings), float32) + embedding(positions, self.position_embeddings)
        alone = isinstance(count, int) and count == 1
        visible = None if alone else arange(start + count, device=tokens.device) <= positions[:, None]
        for block in self.blocks:
            x = block(x, start, visible)
        return linear(self.final_norm(x[-1]), self.head)
