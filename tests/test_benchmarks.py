"""The benchmarks' own logic. Nothing here is timed."""

import json
import sys
import time

import pytest

from benchmarks import host
from benchmarks.gpu import __main__ as script
from benchmarks.gpu.summary import to_markdown


def test_the_host_benchmark_decodes_every_sequence_in_each_variant(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "SEQUENCES", 3)
    monkeypatch.setattr(host, "STEPS", 24)
    with host.idle_llm(tmp_path) as llm:
        for sampling in host.VARIANTS.values():  # It raises if a sequence has ended.
            assert len(host.step_seconds(llm, stream=True, **sampling)) == 4


@pytest.mark.parametrize(
    ("code", "seconds", "expected"),
    [("", 60, True), ("1 / 0", 60, False), ("import time; time.sleep(60)", 0.1, False)],
)
def test_a_part_of_the_gpu_script_may_fail_or_be_late(code, seconds, expected):
    command = [sys.executable, "-c", code]
    assert script.succeeds(command, time.monotonic() + seconds, quiet=True) is expected


def test_the_gpu_script_keeps_its_figures_when_a_contender_fails(tmp_path):
    figures = script.Figures(tmp_path)
    figures.add({"batch_plain": 300, "batch_guided": 250, "transformers_batch": 100})
    script.Contender(figures, time.monotonic() + 60, "absent").finish()
    assert json.loads((tmp_path / "gpu.json").read_text())["failed"] == ["absent"]
    table = (tmp_path / "gpu.md").read_text()
    assert "| 300 | 3.0x transformers |" in table and "| 250 | +20.0% time |" in table


def test_the_decode_ceiling_counts_the_weights_that_a_step_reads():
    # Llama-3.1-8B has 8.03e9 weights, and a step reads just a row of the 0.525e9 in its embedding.
    table = to_markdown({"decode": 100, "bytes_per_second": 100 * 2 * (8.03e9 - 0.525e9)})
    share = float(table.splitlines()[2].split("|")[3].split("%")[0])
    assert 100 <= share < 102  # The rest is the KV cache.
