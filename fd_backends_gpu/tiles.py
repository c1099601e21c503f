"""The sizes at which kernels work. They follow the compiler's counts, and none has been timed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final, NamedTuple

import triton


class AttentionTile(NamedTuple):
    """The block sizes and launch options of the attention kernel."""

    rows: int
    keys: int
    warps: int
    stages: int


class MatmulTile(NamedTuple):
    """The block sizes and launch options of the matrix product's kernel."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        """Return the tile as the keyword arguments of a launch."""
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


ROUTER_TILE: Final = MatmulTile(16, 16, 64, 4, 4)
"""A router has few outputs, so its tiles are small enough to spread one row over many programs."""


def padded(size: int) -> int:
    """Return the least side of a tile that holds `size` and that `tl.dot` takes."""
    return max(16, int(triton.next_power_of_2(size)))


@dataclass(frozen=True, kw_only=True, slots=True)
class Tiles:
    """Chooses the kernels' block sizes for one GPU and one dtype."""

    processors: int
    shared_bytes: int
    """The most shared memory that one program may have."""
    item_bytes: int
    deterministic: bool
    attention_override: AttentionTile | None = None
    """The tile for all attention, in place of the usual ones. The tile sweep sets it."""

    @property
    def split(self) -> int:
        """The positions in each fixed split of attention, or 0 if splits follow the batch."""
        return 512 if self.deterministic else 0

    @property
    def _roomy(self) -> bool:
        return self.shared_bytes > 200_000

    def attention(self, head_dim: int, *, prefill: bool) -> AttentionTile:
        """Return the tile for attention in a prefill or in a decode step.

        A latent head's size is that of its key and its value together.

        If deterministic, one tile serves both, so that both sum in one order.

        A key's address is itself loaded, from the block table, so Triton spends two stages on each
        tile that it fetches ahead: 3 or 4 stages fetch one, and 5 fetch two.
        """
        if self.attention_override:
            return self.attention_override
        if head_dim > 256:  # Eight warps have the registers for the sums of so wide a value.
            is_tall = self.item_bytes == 2 and (prefill or self.deterministic)
            return AttentionTile(32 if is_tall else 16, 16, 8, 2 if self.item_bytes == 2 else 1)
        if self.item_bytes == 4 or head_dim > 128:
            return AttentionTile(32 if prefill or self.deterministic else 16, 16, 4, 2)
        if self.deterministic:
            return AttentionTile(64, 32, 4, 5)  # With 64 keys it spills more registers.
        if not prefill:
            return AttentionTile(16, 64, 4, 5)
        return AttentionTile(128, 64, 8, 5 if self._roomy else 2)

    def matmul(self, rows: int, outputs: int) -> MatmulTile:
        """Return the largest tile that gives every processor work.

        Each uses the same matrix instruction, 16 terms at a time, so the tile changes no bit.
        """
        if self.item_bytes == 4:
            return MatmulTile(32, 64, 32, 4, 2)
        tiles = [
            MatmulTile(128, 128, 64, 8, 3),
            MatmulTile(64, 64, 128, 4, 3),
            MatmulTile(64, 32, 128, 4, 4),
            MatmulTile(64, 16, 128, 4, 4),
        ]
        for tile in tiles:
            programs = -(-rows // tile.rows) * -(-outputs // tile.columns)
            if tile.rows <= max(64, 2 * rows - 1) and programs >= 0.9 * self.processors:
                break
        return tile

    def every_matmul(self, outputs: int) -> set[MatmulTile]:
        """Return the tiles that `matmul` chooses for this many outputs, at any number of rows."""
        # The choice changes only just past a multiple of 64 rows, and no more once the tiles of
        # 128 rows in one column give every processor work.
        return {self.matmul(rows, outputs) for rows in range(1, 128 * (self.processors + 1), 64)}

    def experts(self, pairs: int, experts: int) -> MatmulTile:
        """Return the tile of the grouped product, for so many pairs of a row and an expert.

        Where experts have few rows each, reading their weights takes all the time, so the tile is
        low and narrow. That uses another matrix instruction, which `deterministic` rules out.
        """
        if self.item_bytes == 4:
            return MatmulTile(16, 64, 32, 4, 2)
        if pairs <= 16 * experts and not self.deterministic:
            return MatmulTile(16, 32, 128, 4, 4)
        return MatmulTile(64, 64, 64, 4, 3)

    def quantized(self, rows: int) -> MatmulTile:
        """Return the tile for so many rows times one quantized weight. Its depth counts bytes.

        Few rows only wait for the weight, so they get many narrow programs with deep loads.
        """
        if self.item_bytes == 4:
            return MatmulTile(16, 32, 32, 4, 2)
        if rows <= 32 and not self.deterministic:
            return MatmulTile(16, 32, 128, 4, 4)
        return MatmulTile(64, 64, 64, 4, 3)
