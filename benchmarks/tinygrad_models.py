"""GPT-2 and ResNet-18 in tinygrad, as peers. They take the tensors of the same files as ours."""

from typing import Any

from tinygrad import Tensor
from tinygrad.nn.state import safe_load

HEADS = 12


def load(path: str) -> dict[str, Any]:
    return {name: value.to("CPU").realize() for name, value in safe_load(path).items()}


class GPT2:
    def __init__(self, weights: dict[str, Any], cache_length: int) -> None:
        self.weights = weights
        layers = sum(name.endswith("ln_1.weight") for name in weights)
        shape = (2, HEADS, cache_length, weights["wte.weight"].shape[1] // HEADS)
        self.caches = [Tensor.zeros(*shape).contiguous().realize() for _ in range(layers)]

    def norm(self, x: Any, name: str) -> Any:
        return x.layernorm() * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def dense(self, x: Any, name: str) -> Any:
        return x.linear(self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def __call__(self, tokens: list[int], start: int) -> Any:
        count, end = len(tokens), start + len(tokens)
        x = self.weights["wte.weight"][Tensor(tokens)] + self.weights["wpe.weight"][start:end]
        for number, cache in enumerate(self.caches):
            name = f"h.{number}"
            parts = self.dense(self.norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
            parts = parts.reshape(count, 3, HEADS, -1).permute(1, 2, 0, 3)
            cache[:, :, start:end].assign(parts[1:]).realize()
            heads = parts[0].scaled_dot_product_attention(cache[0, :, :end], cache[1, :, :end], is_causal=count > 1)
            x = x + self.dense(heads.permute(1, 0, 2).reshape(count, -1), f"{name}.attn.c_proj")
            hidden = self.dense(self.norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc").gelu()
            x = (x + self.dense(hidden, f"{name}.mlp.c_proj")).contiguous()
        return self.weights["wte.weight"] @ self.norm(x[-1], "ln_f")


def resnet18(weights: dict[str, Any], image: Any) -> Any:
    def layer(x: Any, convolution: str, norm: str, stride: int = 1) -> Any:
        kernel = weights[f"{convolution}.weight"]
        scale, shift, mean, variance = (
            weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        x = x.conv2d(kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return x.batchnorm(scale, shift, mean, (variance + 1e-5).rsqrt())

    x = layer(image, "conv1", "bn1", 2).relu().max_pool2d(3, stride=2, padding=1)
    for name in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
        halves = f"{name}.downsample.0.weight" in weights
        shortcut = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if halves else x
        x = layer(x, f"{name}.conv1", f"{name}.bn1", 2 if halves else 1).relu()
        x = (layer(x, f"{name}.conv2", f"{name}.bn2") + shortcut).relu()
    return x.mean((2, 3)).linear(weights["fc.weight"].T, weights["fc.bias"])
