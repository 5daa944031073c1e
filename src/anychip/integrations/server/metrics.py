"""The Prometheus metrics at /metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from anychip.generation.engine import Stats

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """The server's counters and histograms."""

    def __init__(self, stats: Callable[[], Stats] | None):
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        if stats:
            registry.register(_Engine(stats))
        self.requests = Counter(
            "anychip_requests", "Requests, by path and status", ["path", "status"], registry=registry
        )
        self.latency, self.first_token = (
            Histogram(f"anychip_{name}_seconds", text, buckets=_SECONDS, registry=registry)
            for name, text in (("e2e_request_latency", "Of whole requests"), ("time_to_first_token", "With the queue"))
        )
        self._tokens = [
            Counter(f"anychip_{name}_tokens", text, registry=registry)
            for name, text in (
                ("prompt", "Given"),
                ("generation", "Generated"),
                ("cached", "Given, and found in the cache"),
            )
        ]

    def count(self, prompt_tokens: int, completion_tokens: int = 0, cached_tokens: int = 0) -> None:
        for counter, count in zip(self._tokens, (prompt_tokens, completion_tokens, cached_tokens), strict=True):
            if count:
                counter.inc(count)


class _Engine(Collector):
    def __init__(self, stats: Callable[[], Stats]):
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        yield GaugeMetricFamily("anychip_num_requests_running", "Sequences that have pages", stats.running)
        yield GaugeMetricFamily("anychip_num_requests_waiting", "Sequences that wait for room", stats.waiting)
        yield GaugeMetricFamily("anychip_kv_cache_pages", "Pages in the cache", stats.pages)
        yield GaugeMetricFamily("anychip_kv_cache_free_pages", "Pages that no sequence holds", stats.free_pages)
        yield GaugeMetricFamily("anychip_kv_cache_usage_perc", "From 0 to 1", 1 - stats.free_pages / stats.pages)
        yield CounterMetricFamily(
            "anychip_num_preemptions", "Times that a sequence gave up its pages", stats.preemptions
        )
        yield CounterMetricFamily("anychip_steps", "Steps that the model has taken", stats.steps)
        yield CounterMetricFamily("anychip_spec_decode_num_draft_tokens", "Drafts checked", stats.draft_tokens)
        yield CounterMetricFamily("anychip_spec_decode_num_accepted_tokens", "Of those", stats.accepted_tokens)
