"""A Llama's logits, digests and sampled tokens, bit for bit, written from docs/numerics.md alone.

It shares nothing with the engine, so agreement shows that the page is enough. It covers checkpoints with no biases and
plain RoPE, and assumes that every value stays finite.
"""

import json
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from blake3 import blake3
from numpy.typing import ArrayLike, NDArray

f32, f64 = np.float32, np.float64
Floats = NDArray[np.float32]
Dot = Callable[[Floats, Floats], Floats]
Partial = tuple[Floats, Floats, Floats]

LN2, LOG2E = f32(0.6931472), f32(1.442695)
LN2_64 = 0.6931471805599453
SEGMENT, CHUNK, LANES, TILE, SPAN = 256, 2048, 256, 64, 512


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Floats:
    """The product is exact in f64. The sum is rounded to odd there, so narrowing it equals a single rounding."""
    x, y, z = (np.asarray(v, f32).astype(f64) for v in (a, b, c))
    product = x * y
    total = np.asarray(product + z)
    z_seen = total - product
    error = (product - (total - z_seen)) + (z - z_seen)
    adjust = (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(adjust, np.nextafter(total, np.copysign(np.inf, error)), total).astype(f32)


def horner(coefficients: Sequence[float], x: Floats) -> Floats:
    s = np.full_like(x, coefficients[0])
    for c in coefficients[1:]:
        s = fma(s, x, c)
    return s


def scaled(x: ArrayLike, n: Floats) -> Floats:
    return np.asarray(np.ldexp(np.asarray(x, f32), n.astype(np.int32)))


def exp(x: Floats) -> Floats:
    inside = np.clip(x, f32(-87), f32(88.72283))
    n = fma(inside, LOG2E, 12582912) - f32(12582912)
    r = fma(n, 1.9046542e-9, fma(n, -LN2, inside))
    p = horner([0.0013814559, 0.008368735, 0.04166839, 0.16666521, 0.49999994, 1, 1], r)
    return np.where(x < inside, f32(0), np.where(x > inside, f32(np.inf), scaled(p, n)))


def log1p(f: Floats) -> Floats:
    q = horner([0.087367214, -0.14309621, 0.14918263, -0.16570264, 0.19962025, -0.25001764, 0.3333395, -0.4999999], f)
    return fma(f * f, q, f)


def log(x: Floats) -> Floats:
    m, e = np.frexp(x)
    low = m < f32(0.70710677)
    return fma(e - low, LN2, log1p(np.where(low, m * 2, m) - 1))


def row_sum(x: Floats, squares: bool = False) -> Floats:
    """Sums the last axis, which stays with length 1."""
    sums = []
    for start in range(0, x.shape[-1], CHUNK):
        lanes = np.zeros((*x.shape[:-1], LANES), f32)
        for i in range(start, min(start + CHUNK, x.shape[-1]), LANES):
            part = x[..., i : i + LANES]
            used = lanes[..., : part.shape[-1]]
            used[:] = fma(part, part, used) if squares else used + part
        while half := lanes.shape[-1] // 2:
            lanes = lanes[..., :half] + lanes[..., half:]
        sums.append(lanes)
    while len(sums) > 1:
        sums = [sums[i] + sums[i + 1] if i + 1 < len(sums) else sums[i] for i in range(0, len(sums), 2)]
    return sums[0]


def log_softmax(x: Floats) -> Floats:
    shifted: Floats = x - (x.max(-1, keepdims=True) + 0)
    return shifted - log(row_sum(exp(shifted)))


def to_bf16(x: Floats) -> Floats:
    bits = x.view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(f32)
    return np.where(np.abs(rounded) < 2.0**-56, f32(0), rounded)


def portable_dot(x: Floats, w: Floats) -> Floats:
    """Each row of x with each row of w."""
    # A product of bf16s is exact in f32, so the slow fma is needed only for wider operands.
    exact = all(np.array_equal(v, to_bf16(v)) for v in (x, w))
    total = np.zeros((len(x), len(w)), f32)
    for start in range(0, x.shape[1], SEGMENT):
        s = np.zeros_like(total)
        for a, b in zip(x.T[start : start + SEGMENT, :, None], w.T[start : start + SEGMENT].copy(), strict=True):
            s = a * b + s if exact else fma(a, b, s)
        total = total + s
    return total


def tensor_core_dot(block: int, fraction_bits: int, lowest: int, x: Floats, w: Floats) -> Floats:
    """Each row of x with each row of w."""

    def exponent(v: Floats) -> NDArray[np.int32]:
        return np.where(v == 0, -1000, np.frexp(v)[1] - 1)

    c = np.zeros((len(x), len(w)), f32)
    for start in range(0, x.shape[1], block):
        a, b = x.T[start : start + block, :, None].copy(), w.T[start : start + block, None, :].copy()
        largest = np.maximum((exponent(a) + exponent(b)).max(0), exponent(c))
        unit = np.ldexp(1.0, np.maximum(largest, lowest) - fraction_bits)
        # Every term is an integer below 2^27 in these units, so f64 adds them exactly.
        total = (np.trunc(c / unit) + np.trunc(a * b / unit).sum(0)) * unit + 0
        # Clearing the 29 bits that f32 lacks truncates toward zero.
        c = (total.view(np.int64) >> 29 << 29).view(f64).astype(f32)
    return c


DOTS: dict[str, Dot] = {
    "portable": portable_dot,
    "hopper": partial(tensor_core_dot, 16, 25, -133),
    "ampere": partial(tensor_core_dot, 8, 24, -132),
}


def ln64(x: float) -> float:
    half, e = math.frexp(x)
    u, a = (2 * half - 1) / (2 * half + 1), 0.0
    for k in range(19, -1, -1):
        a = a * (u * u) + 1 / (2 * k + 1)
    return (e - 1) * LN2_64 + 2 * u * a


def exp64(x: float) -> float:
    n = round(x / LN2_64)
    r, a = x - n * LN2_64, 1.0
    for k in range(20, 0, -1):
        a = 1 + a * r / k
    return math.ldexp(a, n)


def rope(x: Floats, positions: NDArray[np.int64], theta: float) -> Floats:
    """x is heads by positions by d."""
    d = x.shape[-1]
    t = np.outer(positions, [exp64(-(2 * i / d) * ln64(theta)) for i in range(d // 2)]) / math.tau
    angle = (t - np.rint(t)) * math.tau
    a = b = np.ones_like(angle)
    for k in range(19, -1, -1):
        a = 1 - a * (angle * angle * (1 / ((2 * k + 1) * (2 * k + 2))))
        b = 1 - b * (angle * angle * (1 / ((2 * k + 2) * (2 * k + 3))))
    c, s = a.astype(f32), (angle * b).astype(f32)
    low, high = np.split(x, 2, -1)
    return np.concatenate([fma(low, c, -(high * s)), fma(high, c, low * s)], -1)


def merge(a: Partial, b: Partial) -> Partial:
    m = np.maximum(a[0], b[0])
    f, g = (np.where(n >= -126, scaled(1, np.maximum(n, -126)), f32(0)) for n in (a[0] - m, b[0] - m))
    return m, fma(a[1], f, b[1] * g), fma(a[2], f, b[2] * g)


def read_safetensors(path: Path) -> tuple[dict[str, Floats], bool]:
    """The tensors widened to f32, and whether every matrix is bf16."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        raw = np.frombuffer(
            data[start + begin : start + end], {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}[entry["dtype"]]
        )
        wide = (raw.astype(np.uint32) << 16).view(f32) if entry["dtype"] == "BF16" else raw.astype(f32)
        tensors[name.removeprefix("model.").removesuffix(".weight")] = wide.reshape(entry["shape"])
    return tensors, all(entry["dtype"] == "BF16" for entry in header.values() if len(entry["shape"]) == 2)


class Llama:
    """One sequence: each call of `forward` continues it."""

    def __init__(self, folder: Path, profile: str = "portable") -> None:
        self.config = json.loads((folder / "config.json").read_text())
        tensors, self.bf16 = read_safetensors(folder / "model.safetensors")
        self.weights = {name: self.operand(w) if w.ndim == 2 else w for name, w in tensors.items()}
        self.dot = DOTS[profile]
        shape = self.config["num_hidden_layers"], 2, self.config["num_key_value_heads"], 0, self.config["head_dim"]
        self.cache = list(np.zeros(shape, f32))

    def operand(self, x: Floats) -> Floats:
        return to_bf16(x) if self.bf16 else x

    def matmul(self, x: Floats, name: str) -> Floats:
        return self.dot(self.operand(x), self.weights[name])

    def norm(self, x: Floats, name: str) -> Floats:
        r = f32(1) / np.sqrt(row_sum(x, squares=True) / f32(x.shape[-1]) + f32(self.config["rms_norm_eps"]))
        return np.asarray(x * r * self.weights[name])

    def weight(self, t: Floats) -> Floats:
        if not self.bf16:
            return exp(t * LN2)
        inside = np.maximum(t, -56)
        n = np.rint(inside)
        p = horner([0.05500893, 0.24221095, 0.6932829, 1], inside - n)
        return np.where(t < -56, f32(0), self.operand(scaled(p, n)))

    def attend(self, q: Floats, k: Floats, v: Floats, positions: NDArray[np.int64]) -> Floats:
        """One head. A tile that a row can't see merges as `empty`, which is the same as skipping it."""
        c = f32(1 / math.sqrt(q.shape[1])) * LOG2E
        zero = np.zeros((len(q), 1), f32)
        empty: Partial = np.full_like(zero, np.finfo(f32).min), zero, np.zeros_like(q)
        whole = empty
        for span in range(0, len(k), SPAN):
            part = empty
            for tile in range(span, min(span + SPAN, len(k)), TILE):
                keys, values = k[tile : tile + TILE], v[tile : tile + TILE]
                visible = tile + np.arange(len(keys)) <= positions[:, None]
                s = np.where(visible, self.dot(q, keys) * c, f32(-np.inf))
                m = np.maximum(part[0], np.ceil(s).max(1, keepdims=True))
                w = self.weight(s - m)
                part = merge(part, (m, row_sum(w), self.dot(w, values.T)))
            whole = merge(whole, part)
        return whole[2] / whole[1] + f32(0)

    def attention(self, x: Floats, layer: int) -> Floats:
        positions = self.cache[layer].shape[2] + np.arange(len(x))
        q, k, v = (
            self.matmul(x, f"layers.{layer}.self_attn.{name}_proj")
            .reshape(len(x), -1, self.config["head_dim"])
            .swapaxes(0, 1)
            for name in "qkv"
        )
        q, k = (rope(y, positions, self.config["rope_parameters"]["rope_theta"]) for y in (q, k))
        k, v = self.cache[layer] = np.concatenate([self.cache[layer], self.operand(np.stack([k, v]))], 2)
        group = len(q) // len(k)
        return np.hstack(
            [self.attend(self.operand(q[h]), k[h // group], v[h // group], positions) for h in range(len(q))]
        )

    def forward(self, tokens: Sequence[int]) -> Floats:
        """A row of logits for each token."""
        h = self.weights["embed_tokens"][list(tokens)]
        for layer in range(len(self.cache)):
            at = f"layers.{layer}."
            x = self.norm(h, at + "input_layernorm")
            h = h + self.matmul(self.attention(x, layer), at + "self_attn.o_proj")
            x = self.norm(h, at + "post_attention_layernorm")
            gate, up = self.matmul(x, at + "mlp.gate_proj"), self.matmul(x, at + "mlp.up_proj")
            h = h + self.matmul(gate / (f32(1) + exp(-gate)) * up, at + "mlp.down_proj")
        return self.matmul(self.norm(h, "norm"), "embed_tokens" if self.config["tie_word_embeddings"] else "lm_head")


def id_bytes(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def noise(key: bytes, position: int, count: int) -> NDArray[np.uint32]:
    """The ChaCha8 words of the first `count` tokens."""
    blocks = b"".join(b"expand 32-byte k" + key + struct.pack("<QQ", i, position) for i in range(-(-count // 16)))
    start = np.frombuffer(blocks, "<u4").reshape(-1, 4, 4).transpose(1, 2, 0)
    a, b, c, d = start.copy()
    for turn in [1, -1] * 4:
        for x, y, z, bits in (a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7):
            x += y
            z ^= x
            z[:] = z << bits | z >> 32 - bits
        # Shifting the rows turns diagonals into columns, and back.
        b, c, d = np.roll(b, -turn, 0), np.roll(c, 2, 0), np.roll(d, turn, 0)
    return np.asarray((np.stack([a, b, c, d]) + start).transpose(2, 0, 1).ravel()[:count])


def gumbel(word: NDArray[np.uint32]) -> Floats:
    v = np.minimum((word.astype(f32) + f32(0.5)) / f32(2**32), f32(1 - 2**-24))
    return -log(-np.where(v < 0.25, log1p(-v), log(1 - v)))


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    seed: int = 0

    def adjust(self, x: Floats, prompt: Sequence[int], output: Sequence[int]) -> Floats:
        count = np.bincount(np.array(output, np.int64), minlength=len(x))
        seen, penalty = np.isin(np.arange(len(x)), [*prompt, *output]), f32(self.repetition_penalty)
        x = np.where(seen, np.where(x < 0, x * penalty, x / penalty), x)
        return np.where(count > 0, fma(count, -self.frequency_penalty, x) - f32(self.presence_penalty), x)

    def choose(self, logits: Floats, prompt: Sequence[int], output: Sequence[int], sample: int) -> int:
        x = self.adjust(logits, prompt, output)
        ranked = np.argsort(-x, kind="stable")
        if self.temperature == 0:
            return int(ranked[0])
        with np.errstate(over="ignore"):
            z = ((x.astype(f64) - f64(x.max())) / self.temperature).astype(f32)
        weights = (exp(z) * f32(2**40)).astype(np.int64)
        kept = ranked[: self.top_k or None]
        # Python's integers, because these products can pass 2^64.
        sums = np.cumsum(weights[kept]).tolist()
        needed = int(self.top_p * 2**32) * sums[-1]
        kept = kept[: next(i for i, total in enumerate(sums, 1) if total * 2**32 >= needed)]
        kept = np.sort(kept[weights[kept] >= max(int(self.min_p * 2**32) * 2**8, 1)])
        key = blake3(struct.pack("<QQ", self.seed, sample) + id_bytes(prompt)).digest()
        return int(kept[np.argmax((z + gumbel(noise(key, len(output), len(x))))[kept])])


@dataclass(frozen=True)
class Run:
    token_ids: list[int]
    logprobs: Floats
    digest: str


def record(prompt: Sequence[int], logits: Floats, tokens: Sequence[int]) -> Run:
    digest = blake3(id_bytes(prompt)).digest()
    for row, token in zip(logits, tokens, strict=True):
        digest = blake3(digest + blake3(row.astype("<f4").tobytes()).digest() + id_bytes([token])).digest()
    return Run(list(tokens), log_softmax(logits)[range(len(tokens)), list(tokens)], digest.hex())


def score(model: Llama, tokens: Sequence[int]) -> Run:
    return record(tokens[:1], model.forward(tokens[:-1]), tokens[1:])


def generate(model: Llama, prompt: Sequence[int], count: int, sampling: Sampling, sample: int = 0) -> Run:
    rows: list[Floats] = []
    output: list[int] = []
    for _ in range(count):
        rows.append(model.forward(output[-1:] or prompt)[-1])
        output.append(sampling.choose(rows[-1], prompt, output, sample))
    return record(prompt, np.stack(rows), output)
