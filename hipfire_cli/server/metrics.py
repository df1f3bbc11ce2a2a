"""What `/metrics` reports, in Prometheus's format."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from hipfire_cli.engine import Result

if TYPE_CHECKING:
    from hipfire_cli.engine.scheduler import Scheduler

_PREFIX = "hipfire"
_OUTCOMES = "stop", "length", "cancelled", "error"
_SECONDS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300


class Metrics:
    """A model's counters, since it was loaded. Tokens and times are counted when a request finishes."""

    def __init__(self, scheduler: "Scheduler | None" = None, *, is_loaded: bool = True) -> None:
        self._registry = registry = CollectorRegistry()
        if is_loaded:
            ProcessCollector(registry=registry)
        if scheduler:
            registry.register(_SchedulerCollector(scheduler))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, _PREFIX, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, (), _PREFIX, registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "Requests that reached the model, by how they ended", "outcome")
        self._prompt = counter("prompt_tokens", "Tokens of prompts, cached ones included")
        self._cached = counter("cached_tokens", "Tokens of prompts that were not read again")
        self._generated = counter("generated_tokens", "Tokens of replies")
        self._drafted = counter("drafted_tokens", "Drafts that were checked")
        self._accepted = counter("accepted_tokens", "Drafts that were kept")
        self._queue = histogram("queue_seconds", "A request's wait for a sequence")
        self._prefill = histogram("prefill_seconds", "Reading a request's prompt")
        self._decode = histogram("decode_seconds", "Writing a request's reply")
        for outcome in _OUTCOMES:
            self._requests.labels(outcome)

    def ended(self, outcome: str) -> None:
        self._requests.labels(outcome).inc()

    def finished(self, result: Result) -> None:
        self.ended("length" if result.finish_reason == "length" else "stop")
        self._prompt.inc(result.prompt_tokens)
        self._cached.inc(result.cached_tokens)
        self._generated.inc(len(result.token_ids))
        self._drafted.inc(result.speculation.drafted)
        self._accepted.inc(result.speculation.accepted)
        self._queue.observe(result.timings.queue_s)
        self._prefill.observe(result.timings.prefill_s)
        self._decode.observe(result.timings.decode_s)

    def pooled(self, tokens: int, seconds: float) -> None:
        self.ended("stop")
        self._prompt.inc(tokens)
        self._prefill.observe(seconds)

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())


class Merged(Collector):
    """The metrics of all models, by name. If there are several, each sample is labelled with its `model`."""

    def __init__(self, models: Mapping[str, list[Metric] | None]) -> None:
        self._families: dict[str, Metric] = {}
        for model, families in models.items():
            label = {"model": model} if len(models) > 1 else {}
            for one in families or Metrics(is_loaded=False).collect():
                family = self._families.setdefault(one.name, Metric(one.name, one.documentation, one.type))
                family.samples += (sample._replace(labels=sample.labels | label) for sample in one.samples)

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())

    def exposition(self, accept: str) -> tuple[bytes, str]:
        """The body and its media type, for a request's Accept header."""
        encode, media_type = choose_encoder(accept)
        return encode(self), media_type


class _SchedulerCollector(Collector):
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        scheduler, prefixes = self._scheduler, self._scheduler.pool.prefixes
        placed = [job.sequence is not None for job in list(scheduler.jobs)]
        for name, meaning, value in (
            ("requests_running", "Requests on the device", sum(placed)),
            ("requests_waiting", "Requests in the queue, or moved to the host", len(placed) - sum(placed)),
            ("prefix_cache_conversations", "Conversations on the device or in host memory", len(prefixes)),
            ("prefix_cache_host_bytes", "Conversations spilled to host memory", prefixes.host_bytes),
        ):
            yield GaugeMetricFamily(f"{_PREFIX}_{name}", meaning, value)
        for name, meaning, value in (
            ("decode_passes", "Passes that wrote replies", scheduler.passes),
            ("decode_rows", "Their rows, drafts included", scheduler.rows),
            ("suspensions", "Times that a request moved to the host for an older one", scheduler.suspensions),
        ):
            yield CounterMetricFamily(f"{_PREFIX}_{name}", meaning, value)
