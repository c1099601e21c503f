"""One layer's attention, timed with other tiles than the usual ones, and checked with each."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from benchmarks.gpu.results import Results
from benchmarks.gpu.timing import best_seconds
from benchmarks.gpu.workloads import Workload
from conformance_tests.kit.tolerances import TOLERANCES
from fd_backends.contract import AttentionOptions, BatchLayout, CacheShape
from fd_backends_gpu.attention import Attention
from fd_backends_gpu.device import Cuda, TritonDevice
from fd_backends_gpu.probes import usable_devices
from fd_backends_gpu.tiles import AttentionTile, Tiles

# Five stages fetch two tiles ahead, and are the likeliest to win. Three fetch one, and seven three.
STAGES_AND_KEYS: Final = [(stages, keys) for stages in (5, 3, 7) for keys in (32, 64, 128)]
_BLOCK_SIZE: Final = 16


class _Case(NamedTuple):
    """One attention workload on which every tile is timed."""

    name: str
    config: dict[str, Any]
    lengths: Sequence[int]
    prefill: bool = False
    deterministic: bool = False


def _cases(work: Workload) -> list[_Case]:
    midway = [len(prompt) + length // 2 for prompt, length in work.batch_requests(0)]
    return [
        _Case("decode, a batch", work.small, midway),
        _Case("decode, one long sequence", work.large, [work.prefill]),
        _Case("prefill", work.large, [work.prefill], prefill=True),
        _Case("deterministic decode, a batch", work.small, midway, deterministic=True),
        _Case("deterministic prefill", work.large, [work.prefill], True, deterministic=True),
    ]


def _layout(case: _Case) -> BatchLayout:
    """Each sequence has blocks of its own, scattered over the cache. No slot is written."""
    lengths = np.array(case.lengths, np.int32)
    positions = np.arange(lengths[0], dtype=np.int32) if case.prefill else lengths - 1
    blocks = np.random.default_rng(0).permutation(len(lengths) * -(-lengths.max() // _BLOCK_SIZE))
    return BatchLayout(
        positions=positions,
        slot_mapping=np.full_like(positions, -1),
        query_starts=np.arange(len(lengths) + 1, dtype=np.int32) * (len(positions) // len(lengths)),
        seq_lens=lengths,
        block_tables=blocks.astype(np.int32).reshape(len(lengths), -1),
    )


class _Layer:
    """Holds the inputs of one case on the device, and runs attention on them."""

    def __init__(self, work: Workload, device: TritonDevice, case: _Case) -> None:
        self._work, self._device, self._layout = work, device, _layout(case)
        heads, kv_heads, dim = (
            case.config[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim")
        )
        self._shape = CacheShape(block_size=_BLOCK_SIZE, num_kv_heads=kv_heads, head_dim=dim)
        self._options = AttentionOptions(
            num_heads=heads, num_kv_heads=kv_heads, head_dim=dim, scale=dim**-0.5
        )
        like: dict[str, Any] = {"dtype": getattr(torch, work.dtype), "device": device.place}
        self._queries = torch.randn(len(self._layout.positions), heads * dim, **like)
        blocks = self._layout.block_tables.size
        self._cache = torch.randn(blocks, 2 * kv_heads, _BLOCK_SIZE, dim, **like)
        self._tiles = Tiles(
            processors=device.processors,
            shared_bytes=device.shared_bytes,
            item_bytes=self._cache.itemsize,
            deterministic=case.deterministic,
        )
        self.usual = self._tiles.attention(dim, prefill=case.prefill)

    def _expected_last_row(self) -> torch.Tensor:
        """The last row's attention, by its definition and in float32."""
        options, length = self._options, int(self._layout.seq_lens[-1])
        pages = self._cache[self._layout.block_tables[-1].tolist()].float()
        keys, values = pages.transpose(0, 1).flatten(1, 2)[:, :length].chunk(2)
        query = self._queries[-1].float().view(options.num_kv_heads, -1, options.head_dim)
        return ((query @ keys.mT * options.scale).softmax(2) @ values).flatten()

    def measure(self, tile: AttentionTile) -> dict[str, Any]:
        """Check and time attention with a tile. The result holds its time, or why it has none."""
        tiles = dataclasses.replace(self._tiles, attention_override=tile)
        attention = Attention(self._device, tiles)
        plan = attention.upload([], self._layout, self._shape)[1]

        def run() -> torch.Tensor:
            return attention.attend(self._queries, None, self._cache, plan, self._options)

        try:
            actual, expected = run()[-1].float(), self._expected_last_row()
        except OutOfResources as error:
            return {"does_not_fit": str(error)}
        difference = float((actual - expected).abs().max() / expected.abs().max())
        if not difference <= TOLERANCES[self._work.dtype].op:
            return {"wrong": f"it is off by {difference:.2g} of the largest value"}
        return {"seconds": best_seconds(self._work, run), "usual": tile == self.usual}


def _open_device(work: Workload) -> TritonDevice:
    if work.emulated:
        from fd_backends_gpu.emulation import Interpreter

        return Interpreter()
    torch.cuda.set_device(index := usable_devices()[0])  # Triton's timer uses the current device.
    return Cuda(index)


def sweep(work: Workload, scratch: Path, results: Results) -> None:
    """Try each tile on every case before the next tile, so that a late run has the best ones."""
    device = _open_device(work)
    layers = {case.name: _Layer(work, device, case) for case in _cases(work)}
    found: dict[str, dict[str, Any]] = {name: {} for name in layers}
    wrong = []
    # The interpreter knows no stages, so a rehearsal varies only the keys.
    for stages, keys in STAGES_AND_KEYS[:3] if work.emulated else STAGES_AND_KEYS:
        for name, layer in layers.items():
            tile = layer.usual._replace(stages=stages, keys=keys)
            label = f"{tile.rows} rows, {keys} keys, {tile.warps} warps, {stages} stages"
            found[name][label] = {"unfinished": True}  # If the GPU faults, this names the tile.
            results.add("tiles", found)
            found[name][label] = layer.measure(tile)
            results.add("tiles", found)
            if "wrong" in found[name][label]:
                wrong.append(f"{name} with {label}")
    if wrong:
        raise RuntimeError(f"attention gave wrong values: {'; '.join(wrong)}")
