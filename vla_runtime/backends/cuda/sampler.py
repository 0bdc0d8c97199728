"""Chooses a token for each row of logits, in Triton. It follows `backends/reference/sampler.py`.

One graph serves greedy and sampled rows alike, because each row's program branches on that row's own settings.
"""

import triton
import triton.language as tl

from vla_runtime.backends import choices

NO_TOKEN = tl.constexpr(choices.NO_TOKEN)
INFINITY_BITS = tl.constexpr(0x7F800000)

# A row's settings are these int64s. Those named as floats hold the bits of a float64. The starts are places in `tail`.
SETTINGS = (
    "low",
    "count",
    "list_start",
    "mask_start",
    "edit_start",
    "edit_count",
    "top_k",
    "noise_key",
    "temperature",
    "top_p",
)
LOW, COUNT, LIST_START, MASK_START, EDIT_START, EDIT_COUNT, TOP_K, NOISE_KEY, TEMPERATURE, TOP_P, WIDTH = map(
    tl.constexpr, range(len(SETTINGS) + 1)
)


@triton.jit
def edit_logits(scores, settings, tail, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each row. Its edits are its tokens, then their penalties, then their shifts."""
    row = tl.program_id(0).to(tl.int64)
    edits = tail + tl.load(settings + row * WIDTH + EDIT_START)
    count = tl.load(settings + row * WIDTH + EDIT_COUNT).to(tl.int32)
    for start in range(0, count, BLOCK):
        n = start + tl.arange(0, BLOCK)
        inside = n < count
        here = scores + row * VOCABULARY + tl.load(edits + n, inside, 0)
        penalty = tl.where(inside, _as_float(tl.load(edits + count + n, inside, 0)), 1.0)
        shift = _as_float(tl.load(edits + 2 * count + n, inside, 0))
        old = tl.load(here, inside, 0.0)
        tl.store(here, tl.where(old < 0, old * penalty, old / penalty) + shift, inside)


@triton.jit
def choose(scores, logits, settings, tail, wants_probabilities, results, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each row. Its result is two float32s: the token, and that token's probability if it is wanted."""
    row = tl.program_id(0).to(tl.int64)
    settings += row * WIDTH
    scores += row * VOCABULARY
    count = tl.load(settings + COUNT).to(tl.int32)
    if count < 0:  # This is a padding row.
        return
    allowed = (tl.load(settings + LOW), tl.load(settings + LIST_START), tl.load(settings + MASK_START))
    temperature = _as_float(tl.load(settings + TEMPERATURE))

    lane_best = tl.full([BLOCK], float("-inf"), tl.float32)
    lane_token = tl.zeros([BLOCK], tl.int64)
    for start in range(0, count, BLOCK):
        tokens, run = _candidates(scores, tail, allowed, count, start, BLOCK)
        run = tl.where(run != run, float("inf"), run)
        lane_token = tl.where(run > lane_best, tokens, lane_token)
        lane_best = tl.maximum(run, lane_best)
    best = tl.max(lane_best)
    token = tl.min(tl.where(lane_best == best, lane_token, VOCABULARY))
    is_finite = tl.abs(best) < float("inf")

    if is_finite & (temperature > 0):
        # A token's gap is how far its scaled score lies below the best. Truncation keeps the gaps up to some reach.
        reach = tl.full([], float("inf"), tl.float32)
        top_k = tl.load(settings + TOP_K).to(tl.float32)
        top_p = _as_float(tl.load(settings + TOP_P))
        if top_k > 0:
            reach = _least_reach(scores, tail, allowed, count, best, temperature, top_k, False, BLOCK)
        if top_p < 1:
            mass = top_p * _within(scores, tail, allowed, count, best, temperature, reach, True, BLOCK)
            by_mass = _least_reach(scores, tail, allowed, count, best, temperature, mass, True, BLOCK)
            reach = tl.minimum(reach, by_mass)
        noise_key = tl.load(settings + NOISE_KEY)
        lane_best = tl.full([BLOCK], float("-inf"), tl.float32)
        for start in range(0, count, BLOCK):
            tokens, run = _candidates(scores, tail, allowed, count, start, BLOCK)
            gap = (best - run) / temperature
            perturbed = tl.where(gap <= reach, _gumbel_noise(noise_key, tokens) - gap, float("-inf"))
            lane_token = tl.where(perturbed > lane_best, tokens, lane_token)
            lane_best = tl.maximum(perturbed, lane_best)
        token = tl.min(tl.where(lane_best == tl.max(lane_best), lane_token, VOCABULARY))

    tl.store(results + row * 2, tl.where(is_finite, token, NO_TOKEN).to(tl.float32))
    if is_finite & (tl.load(wants_probabilities) != 0):
        tl.store(results + row * 2 + 1, _probability(logits + row * VOCABULARY, token, VOCABULARY, BLOCK))


@triton.jit
def _as_float(bits):
    return bits.to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _candidates(scores, tail, allowed, count, start, BLOCK: tl.constexpr):
    """The next tokens of the row's list, or else of its range, and their scores. One outside its mask scores -inf."""
    low, list_start, mask_start = allowed
    n = start + tl.arange(0, BLOCK)
    inside = n < count
    tokens = low + n
    if list_start >= 0:
        tokens = tl.load(tail + list_start + n, inside, 0)
    if mask_start >= 0:
        words = tl.load(tail + mask_start + (tokens >> 6), inside, 0)
        inside = inside & (((words >> (tokens & 63)) & 1) != 0)
    return tokens, tl.load(scores + tokens, inside, float("-inf"))


@triton.jit
def _within(scores, tail, allowed, count, best, temperature, reach, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """How many tokens lie within this reach, or else their probability mass, with the best token's as 1."""
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, BLOCK):
        _, run = _candidates(scores, tail, allowed, count, start, BLOCK)
        gap = (best - run) / temperature
        if BY_MASS:
            total += tl.where(gap <= reach, tl.exp(-gap), 0.0)
        else:
            total += tl.where(gap <= reach, 1.0, 0.0)
    return tl.sum(total)


@triton.jit
def _least_reach(scores, tail, allowed, count, best, temperature, wanted, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """Floats that are not negative have the order of their bits, so bisecting those finds it exactly, with no sort."""
    too_low = tl.full([], -1, tl.int32)
    enough = tl.full([], INFINITY_BITS, tl.int32)
    for _ in range(31):
        middle = enough - (enough - too_low) // 2
        reach = middle.to(tl.float32, bitcast=True)
        suffices = _within(scores, tail, allowed, count, best, temperature, reach, BY_MASS, BLOCK) >= wanted
        enough = tl.where(suffices, middle, enough)
        too_low = tl.where(suffices, too_low, middle)
    return enough.to(tl.float32, bitcast=True)


@triton.jit
def _gumbel_noise(key, tokens):
    bits = key.to(tl.uint64, bitcast=True) + tokens.to(tl.uint64) * tl.full([], 0x9E3779B97F4A7C15, tl.uint64)
    bits = (bits ^ (bits >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    uniform = (bits >> 11).to(tl.int64).to(tl.float32) * (2.0**-53)
    uniform = tl.minimum(tl.maximum(uniform, 2.0**-54), 1 - 2.0**-24)
    # This is -log1p(-uniform). Its series serves for the small values, where 1 - uniform would lose their digits.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform / 5))))
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@triton.jit
def _probability(logits, token, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    chosen = tl.load(logits + token).to(tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        n = start + tl.arange(0, BLOCK)
        total += tl.exp(tl.load(logits + n, n < VOCABULARY, float("-inf")).to(tl.float32) - chosen)
    return 1 / tl.sum(total)
