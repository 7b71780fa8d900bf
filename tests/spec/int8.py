"""The `int8` profile of a Llama, written from docs/numerics.md alone. It assumes that every value stays finite."""

import math
from pathlib import Path

import numpy as np
from llama import LOG2E, SEGMENT, SPAN, TILE, Floats, Llama, Partial, f32, f64, fma, merge, row_sum
from numpy.typing import NDArray

# Integers are held in f64, where all their sums here are exact.
Integers = NDArray[np.float64]
FACTORS = {256: 0.0625, 128: 0.088388346, 64: 0.125, 32: 0.17677669}


def padded(x: Floats) -> Floats:
    return np.pad(x, [(0, 0), (0, -x.shape[1] % 32)])


def butterflies(block: Floats) -> Floats:
    h = 1
    while h < block.shape[1]:
        low, high = block.reshape(len(block), -1, 2, h).transpose(2, 0, 1, 3)
        block = np.stack([low + high, low - high], 2).reshape(block.shape)
        h *= 2
    return block


def rotate(x: Floats, inverse: bool = False) -> Floats:
    """Of padded rows."""
    blocks, start = [], 0
    while start < x.shape[1]:
        size = max(size for size in FACTORS if start + size <= x.shape[1])
        signs = [(-1) ** (i & i >> 1 & 0x55).bit_count() for i in range(start % SEGMENT, start % SEGMENT + size)]
        block, factor = x[:, start : start + size], f32(FACTORS[size]) * np.array(signs, f32)
        blocks.append(butterflies(block) * factor if inverse else butterflies(block * factor))
        start += size
    return np.hstack(blocks)


def quantise(groups: Floats, weights: bool = False) -> tuple[Integers, Floats]:
    """Each row is a group."""
    largest = np.abs(groups).max(1, keepdims=True)
    is_zero = largest < 2.0**-100
    scale = np.where(is_zero, f32(1), largest * f32(0.007874016))
    if weights:
        scale = ((scale.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(f32)
    return np.rint(groups * (1 / scale)).astype(f64), np.where(is_zero, f32(0), scale)


def segments(x: Floats, weights: bool = False) -> list[tuple[Integers, Floats]]:
    x = rotate(padded(x))
    return [quantise(x[:, start : start + SEGMENT], weights) for start in range(0, x.shape[1], SEGMENT)]


class Int8Llama(Llama):
    """Its cache holds floats, which `attend` quantises."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.bf16 = True  # For the attention weights, whatever the checkpoint holds.
        self.matrices = {name: segments(w, weights=True) for name, w in self.weights.items() if w.ndim == 2}
        table = np.hstack([scale * q.astype(f32) for q, scale in self.matrices["embed_tokens"]])
        self.weights["embed_tokens"] = rotate(table, inverse=True)[:, : self.config["hidden_size"]]

    def operand(self, x: Floats) -> Floats:
        return x

    def matmul(self, x: Floats, name: str) -> Floats:
        total = np.zeros((1, 1), f32)
        for (xq, x_scale), (q, scale) in zip(segments(x), self.matrices[name], strict=True):
            total = fma((xq @ q.T).astype(f32) * scale.T, x_scale, total)
        return total + f32(0)

    def attend(self, q: Floats, k: Floats, v: Floats, positions: NDArray[np.int64]) -> Floats:
        c = f32(1 / math.sqrt(q.shape[1])) * LOG2E
        (queries, qs), (keys, ks), (values, vs) = (quantise(rotate(padded(x))) for x in (q, k, v))
        zero = np.zeros_like(qs)
        empty: Partial = np.full_like(zero, np.finfo(f32).min), zero, np.zeros(queries.shape, f32)
        whole = empty
        for span in range(0, len(k), SPAN):
            part = empty
            for start in range(span, min(span + SPAN, len(k)), TILE):
                tile = np.arange(start, min(start + TILE, len(k)))
                scores = (queries @ keys[tile].T).astype(f32) * ks[tile].T * (qs * c)
                s = np.where(tile <= positions[:, None], scores, f32(-np.inf))
                m = np.maximum(part[0], np.ceil(s).max(1, keepdims=True))
                w = self.weight(s - m)
                u = w * vs[tile].T
                a = u.max(1, keepdims=True)
                scale = np.where(a < 2.0**-100, f32(0), a * f32(0.003921569))
                inverse = f32(255) / np.where(a < 2.0**-100, f32(np.inf), a)
                p = np.rint(u.astype(f64) * inverse)
                part = merge(part, (m, row_sum(w), (p @ values[tile]).astype(f32) * scale))
            whole = merge(whole, part)
        return rotate(whole[2] / whole[1], inverse=True)[:, : q.shape[1]] + f32(0)
