"""The benchmarks' own logic. Nothing here is timed."""

import numpy as np
import pytest

from benchmarks import accuracy, chart, host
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


def test_the_ceiling_of_a_model_with_experts_counts_only_its_active_weights():
    # Qwen3-30B-A3B has 3.35e9 active weights, of which 0.311e9 are its embedding.
    table = to_markdown({"moe_decode": 100, "bytes_per_second": 100 * 2 * (3.35e9 - 0.311e9)})
    [row] = [line for line in table.splitlines() if "30B-A3B" in line]
    assert 100 <= float(row.split("|")[3].split("%")[0]) < 101


def test_the_chart_and_the_pages_show_the_committed_results():
    for path, content in chart.published_files().items():
        assert path.read_text(encoding="utf-8") == content, f"`make chart` updates {path}"


def test_the_divergence_is_from_the_reference_and_leaves_out_the_first_position():
    reference, other = np.log([[0.9, 0.1], [0.5, 0.5]]), np.log([[0.1, 0.9], [0.2, 0.8]]) + 3
    assert accuracy.mean_divergence(reference, other) == pytest.approx(np.log(0.5 / 0.4))
