"""The kernels of a mixture-of-experts layer. A pair is one row with one of its experts.

Every grid follows from the step's shape alone, so a graph can replay them under any routing.
"""

import triton
import triton.language as tl


@triton.jit
def _best(values: tl.tensor, free: tl.tensor, index: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The lowest index, along the last axis, of the largest of the free values."""
    top = tl.max(tl.where(free, values, -float("inf")), -1, keep_dims=True)
    return tl.min(tl.where(free & (values == top), index, BLOCK), -1, keep_dims=True)


@triton.jit
def _in_best_groups(
    biased: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BY_BEST: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Tell which experts lie in the groups whose best expert, or best two, score most."""
    expert, group = tl.arange(0, BLOCK)[None, :], tl.arange(0, GROUP_BLOCK)
    member = (expert // (EXPERTS // GROUPS) == group[:, None]) & (expert < EXPERTS)
    values = tl.where(member, biased[None, :], -float("inf"))
    sums = tl.max(values, 1)
    if not BY_BEST:
        first = _best(values, member, expert, BLOCK)
        sums += tl.max(tl.where(expert == first, -float("inf"), values), 1)
    free = group < GROUPS
    for _ in range(TOP_GROUPS):
        free &= group != _best(sums, free, group, GROUP_BLOCK)
    return tl.max((member & ~free[:, None]).to(tl.int32), 0) > 0


@triton.jit
def select(
    logits: tl.tensor,
    logit_bias: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    least_sum: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BY_BEST: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
) -> None:
    """Choose and weigh a row's experts from the router's logits, with one program per row."""
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    free = expert < EXPERTS
    values = tl.load(logits + row * EXPERTS + expert, free, -float("inf"))
    if logit_bias is not None:
        values += tl.load(logit_bias + expert, free, 0.0)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-values))
    else:
        powers = tl.exp(values - tl.max(values))
        scores = powers / tl.sum(powers)
    biased = scores
    if bias is not None:
        biased += tl.load(bias + expert, free, 0.0)
    biased = tl.where(biased == biased, biased, 0.0)  # A row of NaN must still get valid ids.
    if TOP_GROUPS < GROUPS:
        free = _in_best_groups(biased, EXPERTS, GROUPS, TOP_GROUPS, BY_BEST, BLOCK, GROUP_BLOCK)

    place = tl.full([BLOCK], TOP_K, tl.int32)  # Each chosen expert's column in the results.
    for k in range(TOP_K):
        place = tl.where(expert == _best(biased, free & (place == TOP_K), expert, BLOCK), k, place)
    chosen = place < TOP_K
    if RENORMALIZE:
        scores /= tl.maximum(tl.sum(tl.where(chosen, scores, 0.0)), least_sum)
    scores *= scale
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, chosen, 0.0)
    tl.store(ids + row * TOP_K + place, expert, chosen)
    tl.store(weights + row * TOP_K + place, scores, chosen)


@triton.jit(do_not_specialize=["pairs", "rows"])
def group_pairs(
    ids: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """List an expert's pairs in its row of `members` [E, T], with one program per expert."""
    expert, count = tl.program_id(0), 0
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_own = tl.load(ids + pair, pair < pairs, -1) == expert
        place = count + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(members + expert * rows + place, pair, is_own & (place < rows))
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, tl.minimum(count, rows))


@triton.jit
def _pairs_of_tile(
    members: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its pairs, and which of those exist. Past the last tile, none does."""
    every = tl.arange(0, EXPERT_BLOCK)
    sizes = tl.load(counts + every, every < EXPERTS, 0)
    tiles = tl.cdiv(sizes, ROWS)
    is_before = tl.cumsum(tiles) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    place = (tile - tl.sum(tl.where(is_before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    is_pair = place < tl.sum(tl.where(every == expert, sizes, 0))
    return expert, tl.load(members + expert * rows + place, is_pair, 0).to(tl.int64), is_pair


@triton.jit
def _gated(
    gate: tl.tensor,
    up: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
) -> tl.tensor:
    """Apply an expert's activation. Each function is `gate * sigmoid(steepened)`."""
    if ACTIVATION == "clamped_swiglu":  # Each comparison is false for NaN, which therefore stays.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        steepened = ALPHA * gate
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u); 2 * sqrt(2 / pi).
        steepened = 1.59576912 * (gate + 0.044715 * gate * gate * gate)
    else:
        steepened = gate
    return gate / (1 + tl.exp(-steepened)) * up


@triton.jit(do_not_specialize=["rows"])
def grouped_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiply a tile of one expert's pairs by some of that expert's columns, in one order.

    With `GATED`, x has a row for each token, and the result is the gated activation of two
    products. Otherwise x has a row for each pair. Programs past the last tile end at once.
    """
    tile = tl.program_id(0) // tl.cdiv(outputs, COLUMNS)
    expert, pair, is_pair = _pairs_of_tile(members, counts, rows, tile, EXPERTS, EXPERT_BLOCK, ROWS)
    if expert >= EXPERTS:
        return
    column = tl.program_id(0) % tl.cdiv(outputs, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, DEPTH)
    left = x + (pair // TOP_K if GATED else pair)[:, None] * inputs + depth[None, :]
    first_column = expert.to(tl.int64) * (2 * outputs if GATED else outputs)
    right = weight + (first_column + column[None, :]) * inputs + depth[:, None]
    total, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, inputs, DEPTH):
        inside = depth < inputs - done
        is_weight = (column[None, :] < outputs) & inside[:, None]
        a = tl.load(left + done, is_pair[:, None] & inside[None, :], 0.0)
        total = tl.dot(a, tl.load(right + done, is_weight, 0.0), total, input_precision="ieee")
        if GATED:
            b = tl.load(right + outputs * inputs + done, is_weight, 0.0)
            up = tl.dot(a, b, up, input_precision="ieee")
    if bias is not None:
        own_bias, is_column = bias + first_column + column, column < outputs
        total += tl.load(own_bias, is_column, 0.0).to(tl.float32)[None, :]
        if GATED:
            up += tl.load(own_bias + outputs, is_column, 0.0).to(tl.float32)[None, :]
    if GATED:
        total = _gated(total, up, ACTIVATION, LIMIT, ALPHA)
    at = pair[:, None] * outputs + column[None, :]
    tl.store(out + at, total, is_pair[:, None] & (column[None, :] < outputs))


@triton.jit
def sum_pairs(
    results: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum a row's weighted results in the order of its ids. The grid is (rows, column blocks)."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(TOP_K):
        result = tl.load(results + (row * TOP_K + k) * width + columns, columns < width, 0.0)
        total += tl.load(weights + row * TOP_K + k) * result.to(tl.float32)
    tl.store(out + row * width + columns, total, columns < width)
