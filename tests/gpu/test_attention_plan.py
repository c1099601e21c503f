import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fd_backends.contract import BatchLayout
from fd_backends_gpu.attention_plan import plan_jobs, spare_jobs
from fd_backends_gpu.tiles import Tiles

SEQUENCES = st.lists(
    st.tuples(st.sampled_from([1, 1, 1, 2, 128, 300]), st.integers(0, 3000) | st.just(400_000)),
    min_size=1,
    max_size=40,
)


def plan(sequences, *, deterministic, kv_heads=8):
    counts, earlier = np.array(sequences, np.int32).T
    layout = BatchLayout(
        positions=np.concatenate([np.arange(past, past + count) for count, past in sequences]),
        slot_mapping=np.zeros(counts.sum(), np.int32),
        query_starts=np.concatenate([[0], np.cumsum(counts)]).astype(np.int32),
        seq_lens=counts + earlier,
        block_tables=np.zeros((len(counts), 7), np.int32),
    )
    tiles = Tiles(processors=132, shared_bytes=232_448, item_bytes=2, deterministic=deterministic)
    return layout, tiles, plan_jobs(layout, tiles, kv_heads, 128)


@given(SEQUENCES, st.booleans(), st.sampled_from([1, 8, 40]))
def test_jobs_cover_each_rows_keys_once_and_parts_never_collide(sequences, fixed, kv_heads):
    layout, tiles, jobs = plan(sequences, deterministic=fixed, kv_heads=kv_heads)
    decoding = sum(count == 1 for count, _ in sequences)
    assert len(jobs.merges) == decoding
    assert len(jobs.decode) == (decoding and decoding + spare_jobs(tiles, kv_heads))

    spans, written = {row: [] for row in range(len(layout.positions))}, {}
    for first, count, position, table, start, end, part, _ in [*jobs.decode, *jobs.prefill]:
        for row in range(first, first + count):
            assert position + row - first == layout.positions[row]
            assert table == 7 * (np.searchsorted(layout.query_starts, row, side="right") - 1)
            spans[row].append((start, min(end, layout.positions[row] + 1), part))
        if count and part >= 0:
            assert not fixed or start % tiles.split == 0
            for number, run in enumerate(range(start, end, tiles.split or end)):
                assert written.setdefault(part + number, (first, run)) == (first, run)
    merges = {row: range(first, first + count) for row, first, count in jobs.merges}
    for row, pieces in spans.items():
        starts, ends, parts = zip(*sorted(pieces), strict=True)
        assert [*starts, layout.positions[row] + 1] == [0, *ends]
        assert parts == (-1,) if not merges.get(row) else min(parts) >= 0
        in_order = sorted((run, part) for part, (owner, run) in written.items() if owner == row)
        assert [part for _, part in in_order] == list(merges.get(row, ()))
    assert max(written, default=0) < jobs.parts


def test_one_long_sequence_is_spread_over_the_chip():
    for deterministic in (False, True):
        _, _, jobs = plan([(1, 100_000)], deterministic=deterministic)
        assert 8 * np.count_nonzero(jobs.decode[:, 1]) >= 4 * 132
