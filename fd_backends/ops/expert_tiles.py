"""The shapes in which `TorchOps` runs experts as one batched product, with no wait for ids.

A pair is one row with one of its experts. The pairs are sorted by expert, and each expert's are cut
into tiles of equal height, the last of them padded. Each tile is multiplied by a gathered copy of
its expert's weight. The shapes follow from the number of pairs alone, so a graph can hold them.
"""

from __future__ import annotations

from typing import NamedTuple


class TileShape(NamedTuple):
    """The tiles of one step."""

    height: int
    """The pairs in one tile. With 1, each pair is its own tile, and nothing needs sorting."""
    tiles: int
    """Enough tiles for any routing. The spare ones repeat an expert that is in use."""


def tile_shape(pairs: int, experts: int) -> TileShape:
    """Choose tiles as high as an expert's mean load. There are then under two for each expert."""
    height = -(-pairs // experts)
    # Each expert's last tile may lack up to `height - 1` pairs.
    return TileShape(height, (pairs + experts * (height - 1)) // height)
