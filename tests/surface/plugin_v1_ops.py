"""A vendor's ops for interface version 1. Never edit it: every release must run it as it is.

It is a bare `OpsRunner` over ops that share no code with the core. They raise at any role, format,
tensor type, array type or option that version 1 did not have, and their handles are opaque. So it
fails if the core gives an old op something new, or looks inside what an op has made.
"""

import dataclasses

import numpy as np

from fd_backends import contract

FIELDS = {
    "AttentionOptions": "num_heads num_kv_heads head_dim scale sliding_window",
    "BatchLayout": "positions slot_mapping query_starts seq_lens block_tables",
    "CacheShape": "block_size num_kv_heads head_dim",
    "DrawSettings": "vocab_limit temperatures min_p top_k top_p uniforms",
    "HeadNorm": "query key eps",
    "LogitEdits": "replacements penalties bias masks",
    "LogprobQuery": "temperatures normalize top_k entropy",
    "Penalties": "history repetition presence frequency",
    "Replacements": "rows logits",
    "RopeOptions": "num_heads num_kv_heads head_dim interleaved norm",
    "SparseRows": "offsets ids values",
    "TokenMasks": "rows words",
    "WeightSource": "name role shape format chunks bias shard",
}
DIMENSIONS = {"linear": 2, "embedding": 2, "tied_embedding": 2, "norm": 1}


def require(holds, what):
    if not holds:
        raise TypeError(f"version 1 does not know {what}")


def known(value, kind):
    """A field that came later must be left at its default."""
    if value is None:
        return None
    require(type(value).__name__ == kind, f"a {type(value).__name__} in place of a {kind}")
    for field in dataclasses.fields(value):
        if field.name not in FIELDS[kind].split():
            require(getattr(value, field.name) is field.default, f"{kind}.{field.name}")
    return value


class Handle:
    """Stands for memory on the chip. It has no shape, no values and no arithmetic."""

    __slots__ = ("_kind", "_parts")

    def __init__(self, kind, *parts):
        self._kind, self._parts = kind, parts


def opened(handle, *kinds):
    require(type(handle) is Handle and handle._kind in kinds, f"{handle!r} as one of {kinds}")
    return handle._parts


def tensor(array):
    kind = "int32" if array.dtype.kind == "i" else "float32"
    return Handle(kind, array.astype(kind))


def floats(handle, dimensions=2):
    [array] = opened(handle, "float32")
    require(array.ndim == dimensions, f"floats of the shape {array.shape} here")
    return array


def indices(handle, limit):
    [array] = opened(handle, "int32")
    require(array.ndim == 1 and ((array >= 0) & (array < limit)).all(), f"the indices {array}")
    return array


def normed(x, weight, eps):
    [values, _] = opened(weight, "norm")
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps)) * values


def entries(sparse, row):
    known(sparse, "SparseRows")
    own = slice(sparse.offsets[row], sparse.offsets[row + 1])
    return sparse.ids[own], sparse.values[own]


def top(x, k):
    ids = np.flatnonzero(x >= np.partition(x, -k)[-k])
    return ids[np.argsort(-x[ids], kind="stable")][:k]


def draw_one(x, temperature, min_p, top_k, top_p, uniform):
    """It leaves the processed logits in x."""
    if not np.isfinite(x.max()):
        return contract.ALL_BANNED if x.max() == -np.inf else contract.NOT_FINITE
    if temperature == 0 or min_p > 0 or top_k > 0 or top_p < 1:
        order = top(x, 1 if temperature == 0 else min(top_k or len(x), len(x)))
        weights = np.exp(x[order].astype(np.float64) - x.max())
        mass = np.cumsum(weights[weights >= min_p])
        kept = order[: len(mass) if top_p == 1 else 1 + np.searchsorted(mass, top_p * mass[-1])]
        values = x[kept]
        x[:] = -np.inf
        x[kept] = values
    mass = np.cumsum(np.exp(x.astype(np.float64) - x.max()))
    return np.searchsorted(mass, uniform * mass[-1], side="right")


class StrictOps(contract.Ops):
    def upload(self, arrays):
        for array in arrays:
            require(type(array) is np.ndarray, f"uploading a {type(array).__name__}")
            require(array.dtype.name in ("int32", "float32"), f"uploading {array.dtype}")
            require(array.ndim in (1, 2), f"uploading the shape {array.shape}")
        return [tensor(array) for array in arrays]

    def download(self, tensors):
        copies = [opened(one, "int32", "float32")[0].copy() for one in tensors]
        return lambda: copies

    def load_weight(self, source):
        known(source, "WeightSource")
        require(DIMENSIONS.get(source.role) == len(source.shape), f"{source.role} {source.shape}")
        require(source.format in ("float32", "float16", "bfloat16"), source.format)
        require(source.bias is None or source.role == "linear", f"a bias on {source.role}")
        chunks = list(source.chunks())
        require(all(chunk.dtype.name == source.format for chunk in chunks), "chunks of this type")
        values = np.concatenate(chunks).astype(np.float32)
        require(values.shape == source.shape, f"chunks of {values.shape} for {source.shape}")
        return Handle(source.role, values, None if source.bias is None else source.bias.copy())

    def cache_block_bytes(self, shape):
        known(shape, "CacheShape")
        return 8 * shape.block_size * shape.num_kv_heads * shape.head_dim

    def allocate_cache(self, shape, num_blocks):
        known(shape, "CacheShape")
        size = (2, shape.num_kv_heads, num_blocks * shape.block_size, shape.head_dim)
        return Handle("cache", np.empty(size, np.float32), shape.block_size)

    def free_memory(self):
        return contract.FreeMemory(num_bytes=4 << 30, shared_with_host=True)

    def take_rows(self, x, rows):
        return tensor(floats(x)[indices(rows, len(floats(x)))])

    def carry_tokens(self, ids, rows, drawn, sources):
        [out], [drawn] = opened(ids, "int32"), opened(drawn, "int32")
        out = out.copy()
        out[indices(rows, len(out))] = np.maximum(drawn[indices(sources, len(drawn))], 0)
        return tensor(out)

    def embed(self, ids, weight):
        table, _ = opened(weight, "embedding", "tied_embedding")
        return tensor(table[indices(ids, len(table))])

    def linear(self, x, weight):
        values, bias = opened(weight, "linear", "tied_embedding")
        return tensor(floats(x) @ values.T + (0 if bias is None else bias))

    def add_rms_norm(self, x, residual, weight, eps):
        require(residual is None or floats(residual).shape == floats(x).shape, "broadcasting")
        total = floats(x) if residual is None else floats(x) + floats(residual)
        return tensor(normed(total, weight, eps)), tensor(total)

    def gated_silu(self, gate_up):
        gate, up = np.split(floats(gate_up), 2, axis=1)
        return tensor(gate * np.exp(-np.logaddexp(0, -gate.astype(np.float64))) * up)

    def rope_angles(self, positions, frequencies, scale):
        angles = indices(positions, 2**31).astype(np.float32)[:, None] * floats(frequencies, 1)
        return tensor(np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(scale))

    def rope(self, qkv, angles, options):
        known(options, "RopeOptions")
        count, turned = floats(angles).shape[1] // 2, options.num_heads + options.num_kv_heads
        heads = floats(qkv).reshape(-1, turned + options.num_kv_heads, options.head_dim).copy()
        if norm := known(options.norm, "HeadNorm"):
            queries, keys = heads[:, : options.num_heads], heads[:, options.num_heads : turned]
            queries[:] = normed(queries, norm.query, norm.eps)
            keys[:] = normed(keys, norm.key, norm.eps)
        first = np.arange(count) * (2 if options.interleaved else 1)
        second = first + (1 if options.interleaved else count)
        cos, sin = np.split(floats(angles)[:, None], 2, axis=2)
        a, b = heads[:, :turned, first], heads[:, :turned, second]
        heads[:, :turned, first], heads[:, :turned, second] = a * cos - b * sin, b * cos + a * sin
        return tensor(heads.reshape(len(heads), -1))

    def attention(self, qkv, cache, plan, options):
        layout, options = known(plan, "BatchLayout"), known(options, "AttentionOptions")
        (slots, size), kv_heads, dim = (
            opened(cache, "cache"),
            options.num_kv_heads,
            options.head_dim,
        )
        heads = floats(qkv).reshape(len(layout.positions), options.num_heads + 2 * kv_heads, dim)
        written = layout.slot_mapping >= 0
        fresh = heads[written, options.num_heads :].reshape(-1, 2, kv_heads, dim)
        slots[:, :, layout.slot_mapping[written]] = fresh.transpose(1, 2, 0, 3)
        queries = heads[:, : options.num_heads].reshape(len(heads), kv_heads, -1, dim)
        out = np.empty_like(queries)
        for s, (table, length) in enumerate(zip(layout.block_tables, layout.seq_lens, strict=True)):
            first, end = layout.query_starts[s : s + 2]
            in_order = np.array_equal(
                layout.positions[first:end], range(length - end + first, length)
            )
            require(in_order, "rows whose positions are not consecutive")
            past = np.arange(length)
            keys, values = slots[:, :, None, table[past // size] * size + past % size]
            for start in range(first, end, 128):
                rows = slice(start, min(start + 128, end))
                seen = layout.positions[rows][-1] + 1
                own = queries[rows].transpose(1, 2, 0, 3) * np.float32(options.scale)
                scores = own @ keys[:, :, :seen].swapaxes(2, 3)
                back = layout.positions[rows, None] - past[:seen]
                scores[:, :, (back < 0) | (back >= (options.sliding_window or seen))] = -np.inf
                weights = np.exp(scores - scores.max(3, keepdims=True))
                mixed = weights @ values[:, :, :seen] / weights.sum(3, keepdims=True)
                out[rows] = mixed.transpose(2, 0, 1, 3)
        return tensor(out.reshape(len(out), -1))

    def edit_logits(self, logits, edits):
        out, edits = floats(logits).copy(), known(edits, "LogitEdits")
        if replacements := known(edits.replacements, "Replacements"):
            out[replacements.rows] = replacements.logits
        for r, row in enumerate(out):
            if p := known(edits.penalties, "Penalties"):
                ids, counts = entries(p.history, r)
                x = np.where(row[ids] > 0, row[ids] / p.repetition[r], row[ids] * p.repetition[r])
                row[ids] = x - (p.frequency[r] * counts + p.presence[r]) * (counts > 0)
            if edits.bias is not None:
                ids, values = entries(edits.bias, r)
                row[ids] += values
        if masks := known(edits.masks, "TokenMasks"):
            require(masks.words.shape[1] == -(-out.shape[1] // 32), "masks of this width")
            ids = np.arange(out.shape[1])
            for r, words in zip(masks.rows, masks.words, strict=True):
                out[r, (words[ids // 32] >> ids % 32) & 1 == 0] = -np.inf
        return tensor(out)

    def draw(self, logits, settings, keep_processed):
        s = known(settings, "DrawSettings")
        require((s.top_k >= 0).all() and (s.temperatures >= 0).all(), "negative settings")
        x = floats(logits) / np.where(s.temperatures == 0, np.float32(1), s.temperatures)[:, None]
        x[:, s.vocab_limit :] = -np.inf
        columns = zip(x, s.temperatures, s.min_p, s.top_k, s.top_p, s.uniforms, strict=True)
        ids = np.array([draw_one(*row) for row in columns], np.int32)
        return tensor(ids), tensor(x) if keep_processed else None

    def logprobs(self, logits, ids, query):
        query, [ids] = known(query, "LogprobQuery"), opened(ids, "int32")
        wide = (len(ids), max(0, query.top_k.max()))
        own, entropy, ranks = np.zeros(len(ids)), np.zeros(len(ids)), np.zeros(len(ids), int)
        top_ids, top_values = np.zeros(wide, int), np.zeros(wide)
        for r, (row, token, k) in enumerate(zip(floats(logits), ids, query.top_k, strict=True)):
            if token < 0 or k < 0:
                continue
            if not np.isfinite((x := row / query.temperatures[r]).max()):
                own[r] = np.nan
                continue
            logs = x - x.max() - np.float32(np.log(np.exp(x - x.max()).sum(dtype=np.float64)))
            values = logs if query.normalize[r] else x
            own[r] = values[token]
            ranks[r] = 1 + (x > x[token]).sum() + (x[:token] == x[token]).sum()
            if k:
                top_ids[r, :k] = top(x, k)
                top_values[r, :k] = values[top_ids[r, :k]]
            if query.entropy:
                entropy[r] = -(np.exp(logs) * np.where(x > -np.inf, logs, 0)).sum(dtype=np.float64)
        return contract.Scores(*map(tensor, (own, ranks, top_ids, top_values, entropy)))


class StrictBackend(contract.Backend):
    name = "v1-ops"
    capabilities = contract.Capabilities(
        interface_version=1, dtypes=("float32",), features=frozenset({"overlap", "weight_update"})
    )

    def probe(self):
        return contract.Probe(devices=("CPU",))

    def create_runner(self, options):
        from fd_backends.runner import OpsRunner

        return OpsRunner(StrictOps(), options)


@contract.hookimpl
def fd_backends_get_backends():
    return [StrictBackend()]
