"""Attention over keys and values that have been read from the cache."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """[batch, heads, rows, dim] in and out. `mask` is added to the scores; `k` and `v` may have fewer heads."""
    if softcap is not None or sinks is not None:
        return _explicit(q, k, v, mask, scale, softcap, sinks)
    count, heads, rows, dim = q.shape
    if q.is_cpu or heads == k.shape[1]:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=heads != k.shape[1])
    return grouped_as_rows(q, k, v, mask, scale).reshape(count, heads, rows, dim)


def grouped_as_rows(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """CUDA's fused kernel that takes a mask takes no shared heads, so a group's heads become more rows of one."""
    group = q.shape[1] // k.shape[1]
    mask = None if mask is None else mask.tile(group, 1)
    return F.scaled_dot_product_attention(q.reshape(*k.shape[:2], -1, q.shape[3]), k, v, mask, scale=scale)


def _explicit(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """For what SDPA lacks: scores squashed by tanh, and a learnt score for each head that attends to nothing."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT).float() * (scale or 1 / math.sqrt(q.shape[-1]))
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None:
        scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(dim=-1)[..., : k.shape[2]].to(v.dtype) @ v
