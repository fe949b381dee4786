"""Prometheus metrics. No label holds anything that a client wrote."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from s1rt.runtime.execution.scheduler import Counters
from s1rt.runtime.http.service import Service

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    """One app's metrics. They have their own registry, so they never clash with others in the process."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = CollectorRegistry()
        self._seconds = Histogram(
            "s1rt_request_seconds",
            "The time to answer POST /v1/systemone. Status 499 means that the client left first.",
            ["status"],
            buckets=_SECONDS,
            registry=self._registry,
        )
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def observe(self, status: int, seconds: float) -> None:
        self._seconds.labels(status).observe(seconds)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        service, model = self._service, self._service.model
        counters = model.counters if model else Counters()
        yield GaugeMetricFamily("s1rt_ready", "1 while the model can answer.", service.state == "ready")
        yield GaugeMetricFamily(
            "s1rt_requests_admitted", "Read, and not yet answered.", service.request_slots.used
        )
        yield GaugeMetricFamily("s1rt_requests_queued", "Waiting for a pass.", model.queued if model else 0)
        yield CounterMetricFamily("s1rt_passes", "The passes that the backend has run.", counters.passes)
        yield CounterMetricFamily("s1rt_tokens", "The tokens in those passes.", counters.tokens)
