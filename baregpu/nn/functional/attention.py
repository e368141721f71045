"""Attention. `_attend` is its one decomposition; the public function only checks arguments."""

import math

from baregpu.core.dtypes import bool_
from baregpu.nn.arguments import check_probability, widened
from baregpu.nn.functional.basic import dropout
from baregpu.tensor import statistics
from baregpu.tensor.creation import arange, astype
from baregpu.tensor.elementwise import exp, where
from baregpu.tensor.manipulation import reshape
from baregpu.tensor.shapes import broadcast_shapes
from baregpu.tensor.tensor import Tensor, shape_of


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A query that may see no key gives zeros. The result has the query's dtype."""
    _check_shapes(query, key, value, attn_mask, enable_gqa)
    check_probability("dropout_p", dropout_p)
    if attn_mask is not None and not (attn_mask.dtype is bool_ or attn_mask.dtype.is_float):
        raise TypeError(f"attn_mask must be bool or floating-point, not {attn_mask.dtype}")
    if is_causal:
        if attn_mask is not None:
            raise ValueError("pass either attn_mask or is_causal, not both")
        rows, columns = (arange(side.shape[-2], device=query.device) for side in (query, key))
        attn_mask = columns <= rows[:, None]
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1))
    result = _attend(widened(query), widened(key), widened(value), attn_mask, dropout_p, scale, enable_gqa)
    return astype(result, query.dtype, copy=False)


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> None:
    q, k, v = shape_of(query), shape_of(key), shape_of(value)
    problem = f"a query of shape {q}, a key of shape {k} and a value of shape {v} do not fit together"
    if min(len(q), len(k), len(v)) < (3 if grouped else 2) or q[-1] != k[-1] or k[-2] != v[-2]:
        raise ValueError(problem)
    if grouped:
        if any(not side.shape[-3] or query.shape[-3] % side.shape[-3] for side in (key, value)):
            raise ValueError(f"{problem}: the query's heads must be a multiple of the others'")
        k, v = ((*side[:-3], q[-3], *side[-2:]) for side in (k, v))
    try:
        scores = (*broadcast_shapes(q[:-2], k[:-2], v[:-2]), q[-2], k[-2])
    except ValueError:
        raise ValueError(problem + ("" if grouped else "; for grouped queries, pass enable_gqa=True")) from None
    if mask is not None:
        sizes = shape_of(mask)
        if len(sizes) > len(scores) or any(a not in (1, b) for a, b in zip(sizes[::-1], scores[::-1], strict=False)):
            raise ValueError(f"attn_mask of shape {sizes} does not broadcast to the scores' shape {scores}")


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, scale: float, grouped: bool
) -> Tensor:
    product = _grouped_matmul if grouped else Tensor.__matmul__
    scores = product(query, key.mT) * scale
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype is bool_ else scores + astype(mask, scores.dtype)
    if shape_of(scores)[-1] == 0:
        return product(scores, value)
    peak = statistics.max(scores.detach(), axis=-1, keepdims=True)
    weights = exp(scores - where(peak == -math.inf, 0.0, peak))
    total = statistics.sum(weights, axis=-1, keepdims=True)
    return product(dropout(weights, dropout_p), value) / where(total == 0, 1.0, total)


def _grouped_matmul(rows: Tensor, shared: Tensor) -> Tensor:
    """Several heads of `rows` use each head of `shared`, which is never copied."""
    *batch, heads, count, width = rows.shape
    groups = shared.shape[-3]
    if isinstance(count, int):
        # One taller matrix for each group reads the shared head only once.
        product = reshape(rows, (*batch, groups, heads // groups * count, width)) @ shared
        return reshape(product, (*product.shape[:-3], heads, count, product.shape[-1]))
    product = reshape(rows, (*batch, groups, heads // groups, count, width)) @ shared[..., None, :, :]
    return reshape(product, (*product.shape[:-4], heads, *product.shape[-2:]))
