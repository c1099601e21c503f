"""The comparison with other engines, on stand-ins whose times are made up."""

import pytest

from benchmarks import chart
from benchmarks.peers import workloads
from benchmarks.peers.engines.base import CACHE_TOKENS
from benchmarks.peers.results import Figures, SpeedResults
from benchmarks.peers.trials import fastest
from benchmarks.peers.workloads import MAX_ROUNDS, PASSES, Pass, take_turns


class SteadyEngine:
    def __init__(self, name, prefill_seconds, log):
        self.name, self.prefill_seconds, self.log = name, prefill_seconds, log

    def call(self, method, *arguments):
        if method == "reset":
            self.sequences, self.length = arguments

    def seconds(self, method, argument):
        self.log.append(f"{self.name} {method}")
        return self.prefill_seconds if method == "prefill" else 2


@pytest.fixture(autouse=True)
def no_rests(monkeypatch):
    monkeypatch.setattr(workloads, "_REST_SECONDS", 0)


def test_engines_take_turns_and_a_slow_one_prefills_less_often():
    pass_, log = Pass(100, steps=8, prefill="in", decode="out"), []
    engines = {
        name: (SteadyEngine(name, seconds, log), pass_.workloads)
        for name, seconds in {"fast": 5, "slow": 8}.items()
    }
    assert take_turns(pass_, engines, 50, rounds=2, prefill_seconds=10) == {
        "fast": {"in": [20, 20], "out": [4, 4]},
        "slow": {"in": [12.5], "out": [4, 4]},
    }
    first_round = ["fast prefill", "fast decode", "slow prefill", "slow decode"]
    assert log == [*first_round, "fast prefill", "fast decode", "slow decode"]


def test_a_batch_is_prefilled_once_and_its_rate_counts_every_sequence():
    pass_, log = Pass(10, sequences=4, steps=3, decode="out"), []
    engines = {"one": (SteadyEngine("one", 1, log), pass_.workloads)}
    assert take_turns(pass_, engines, 50, rounds=2, prefill_seconds=10) == {"one": {"out": [6, 6]}}
    assert log.count("one prefill") == 1


@pytest.mark.parametrize("pass_", PASSES.values(), ids=PASSES)
def test_the_most_rounds_fit_in_the_cache(pass_):
    engine = SteadyEngine("one", 1, [])
    take_turns(pass_, {"one": (engine, ())}, 50, rounds=MAX_ROUNDS, prefill_seconds=0)
    assert engine.sequences * (engine.length + 32) <= CACHE_TOKENS  # With one block to spare.


def test_each_workload_gets_its_fastest_setting_unless_one_nearly_ties_on_both():
    rates = {"a": {"in": 100, "out": 10}, "b": {"in": 80, "out": 20}}
    assert fastest(rates) == {"in": "a", "out": "b"}
    assert fastest(rates | {"c": {"in": 99, "out": 19.8}}) == {"in": "c", "out": "c"}


def test_the_chart_shows_the_faster_peer_of_each_workload_and_the_table_every_peer():
    contenders = {
        "fd-backends w4a8": Figures(
            rivals=["One int4", "Two Q4"],
            rates={"in": [90, 300, 60], "out": [30]},
            peak_megabytes=5,
        ),
        "One int4": Figures(rates={"in": [45], "out": [10]}, peak_megabytes=10),
        "Two Q4": Figures(rates={"in": [36], "out": [20]}),
    }
    results = SpeedResults(
        model="m", processor="p", threads=2, versions={}, method="", contenders=contenders
    )
    table = chart.readme_figures(results)
    assert "| `w4a8` against One int4 | 2.00x | 3.00x | - | 0.5x |" in table
    assert "| `w4a8` against Two Q4 | 2.50x | 1.50x | - | - |" in table
    first, second = chart.draw_chart(results).split(">in<")[1].split(">out<")
    assert ">45.0<" in first and "One int4" in first and "Two Q4" not in first
    assert ">20.0<" in second and "Two Q4" in second and "One int4" not in second
