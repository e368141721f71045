"""Layers as functions, with PyTorch's names and arguments. Half precision is computed with in float32."""

from baregpu.nn.functional.activations import silu, softmax
from baregpu.nn.functional.attention import scaled_dot_product_attention
from baregpu.nn.functional.basic import embedding, linear
from baregpu.nn.functional.normalization import layer_norm, rms_norm

__all__ = ["embedding", "layer_norm", "linear", "rms_norm", "scaled_dot_product_attention", "silu", "softmax"]
