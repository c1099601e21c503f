"""Prometheus metrics. Rates are taken from the counters."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Final

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fd_backends.engine import EngineStats, RequestOutput

_SECONDS: Final = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics(Collector):
    """Holds one server's Prometheus metrics, in a registry of their own."""

    def __init__(self, stats: EngineStats) -> None:
        self.stats = stats
        """The engine's statistics after its last step."""
        self.num_prompt_tokens = self.num_cached_tokens = self.num_new_tokens = 0
        """The totals so far. A prompt counts when its first token is drawn."""
        self.registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"fd_backends_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"fd_backends_{name}", meaning, buckets=_SECONDS, registry=registry)

        self.finished = counter("finished_sequences", "Replies that have ended.", "reason")
        self.refused = counter("refused_requests", "Requests answered with an error.", "status")
        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival.")
        self.latency = histogram("request_latency_seconds", "From arrival to the last token.")

    def record_step(self, outputs: list[RequestOutput], stats: EngineStats) -> None:
        """Count one step's tokens and finished samples, and keep the statistics after it."""
        self.stats = stats
        for output in outputs:
            for sample in output.outputs:
                self.num_new_tokens += len(sample.token_ids)
                if sample.finish_reason:
                    self.finished.labels(sample.finish_reason).inc()

    def recorder(self, arrival: float) -> Callable[[RequestOutput], None]:
        """Return what times the outputs of an HTTP request that arrived at this moment."""
        begun: set[str] = set()

        def record(output: RequestOutput) -> None:
            if output.request_id not in begun:
                begun.add(output.request_id)
                self.first_token.observe(time.monotonic() - arrival)
                self.num_prompt_tokens += len(output.prompt_token_ids)
                self.num_cached_tokens += output.num_cached_tokens
            if output.finished:
                self.latency.observe(time.monotonic() - arrival)

        return record

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that are kept as plain numbers. Prometheus calls this."""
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
            ("prompt_tokens", "Tokens of the prompts that have been run.", self.num_prompt_tokens),
            ("generation_tokens", "Tokens drawn.", self.num_new_tokens),
            ("preemptions", "Sequences that gave their blocks back.", stats.num_preemptions),
            ("spec_decode_num_draft_tokens", "Drafts verified.", stats.num_drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Drafts accepted.", stats.num_accepted_tokens),
        ):
            yield CounterMetricFamily(f"fd_backends_{name}", meaning, value)
