"""Prometheus metrics. Rates are taken from the counters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fd_backends.engine import EngineStats

_SECONDS: Final = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics(Collector):
    """Holds one server's Prometheus metrics, in a registry of their own."""

    def __init__(self, stats: EngineStats) -> None:
        self.stats = stats
        """The engine's statistics after its last step."""
        self.registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"fd_backends_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"fd_backends_{name}", meaning, buckets=_SECONDS, registry=registry)

        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that have been run.")
        self.generation_tokens = counter("generation_tokens", "Tokens drawn.")
        self.finished = counter("finished_sequences", "Replies that have ended.", "reason")
        self.refused = counter("refused_requests", "Requests answered with an error.", "status")
        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival.")
        self.latency = histogram("request_latency_seconds", "From arrival to the last token.")

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that come from the engine's statistics. Prometheus calls this."""
        stats = self.stats
        for name, meaning, value in (
            ("num_requests_running", "Sequences that are running.", stats.num_running),
            ("num_requests_waiting", "Sequences in the queue.", stats.num_waiting),
            ("kv_cache_blocks", "Blocks in the cache.", stats.num_blocks),
            ("kv_cache_free_blocks", "Blocks that no sequence holds.", stats.num_free_blocks),
            (
                "kv_cache_usage_ratio",
                "The share held.",
                1 - stats.num_free_blocks / stats.num_blocks,
            ),
        ):
            yield GaugeMetricFamily(f"fd_backends_{name}", meaning, value)
        for name, meaning, value in (
            ("preemptions", "Sequences that gave their blocks back.", stats.num_preemptions),
            ("spec_decode_num_draft_tokens", "Drafts verified.", stats.num_drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Drafts accepted.", stats.num_accepted_tokens),
        ):
            yield CounterMetricFamily(f"fd_backends_{name}", meaning, value)
