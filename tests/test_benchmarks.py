"""The benchmarks' own logic. Nothing here is timed."""

from benchmarks import host
from benchmarks.gpu.summary import to_markdown


def test_the_host_benchmark_decodes_every_sequence_in_each_variant(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "SEQUENCES", 3)
    monkeypatch.setattr(host, "STEPS", 24)
    with host.idle_llm(tmp_path) as llm:
        for sampling in host.VARIANTS.values():  # It raises if a sequence has ended.
            assert len(host.step_seconds(llm, stream=True, **sampling)) == 4


def test_the_decode_ceiling_counts_the_weights_that_a_step_reads():
    # Llama-3.1-8B has 8.03e9 weights, and a step reads just a row of the 0.525e9 in its embedding.
    table = to_markdown({"decode": 100, "bytes_per_second": 100 * 2 * (8.03e9 - 0.525e9)})
    share = float(table.splitlines()[2].split("|")[3].split("%")[0])
    assert 100 <= share < 102  # The rest is the KV cache.
