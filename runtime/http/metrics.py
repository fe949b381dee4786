"""Prometheus metrics. No label holds anything that a client wrote."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from s1rt.runtime.http.access_log import RequestRecord
from s1rt.runtime.http.routes import OUTCOMES
from s1rt.runtime.http.service import Service

_UNCHECKED = "unchecked"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    """One app's metrics. They have their own registry, so they never clash with others in the process."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = CollectorRegistry()
        self._seconds = self._histogram(
            "s1rt_request_seconds",
            "The time to answer a POST. Status 499 means that the client left first.",
            "status",
        )
        self._model_seconds = self._histogram(
            "s1rt_model_request_seconds", "The same, for requests whose model is known.", "model", "status"
        )
        self._waits = self._histogram(
            "s1rt_model_queue_wait_seconds", "The wait for a request's first pass.", "model"
        )
        self._truncations = Counter(
            "s1rt_model_truncations", "Answers whose text was cut to fit.", ["model"], registry=self._registry
        )
        self._outcomes = Counter(
            "s1rt_guard_outcomes",
            "What redact and screen found.",
            ["model", "route", "outcome"],
            registry=self._registry,
        )
        for name in service.models.names:  # so that they start at 0, and the first event shows in a rate
            self._waits.labels(name)
            self._truncations.labels(name)
            for route, outcomes in OUTCOMES.items():
                for outcome in (*outcomes, _UNCHECKED):
                    self._outcomes.labels(name, route, outcome)
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def observe(self, record: RequestRecord, status: int) -> None:
        self._seconds.labels(status).observe(seconds := record.seconds)
        if record.served:
            self._model_seconds.labels(record.served.name, status).observe(seconds)
            self._truncations.labels(record.served.name).inc(record.truncated)
            if record.route in OUTCOMES:
                self._outcomes.labels(
                    record.served.name, record.route, record.outcome if status == 200 else _UNCHECKED
                ).inc()
            if (waited := record.queue_seconds) is not None:
                self._waits.labels(record.served.name).observe(waited)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        service, served_models = self._service, self._service.models
        yield GaugeMetricFamily(
            "s1rt_ready", "1 while every model can answer.", served_models.state == "ready"
        )
        yield GaugeMetricFamily("s1rt_requests_admitted", "Read, and not yet answered.", service.slots.used)
        yield GaugeMetricFamily("s1rt_held_bytes", "Large bodies and replies in memory.", service.budget.used)
        yield from self._by_model(
            GaugeMetricFamily, "requests_queued", "Waiting for a pass.", served_models.queued
        )
        yield from self._by_model(
            CounterMetricFamily,
            "passes",
            "The passes run.",
            lambda name: served_models.work_done(name).passes,
        )
        yield from self._by_model(
            CounterMetricFamily,
            "tokens",
            "The tokens in them.",
            lambda name: served_models.work_done(name).tokens,
        )
        reloads = CounterMetricFamily("s1rt_reloads", "Reloads on SIGHUP.", labels=["outcome"])
        for outcome, count in served_models.reloads.items():
            reloads.add_metric([outcome], count)
        ready = GaugeMetricFamily("s1rt_model_ready", "1 while the model can answer.", labels=["model"])
        identities = InfoMetricFamily("s1rt_model", "What answers under each name.", labels=["model"])
        for each in served_models.served:
            ready.add_metric([each.name], each.model.healthy)
            facts = {
                key: str(getattr(each.model, key)) for key in ("digest", "family", "backend", "precision")
            }
            identities.add_metric([each.name], facts)
        yield from (reloads, ready, identities)

    def _by_model(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        text: str,
        read: Callable[[str], int],
    ) -> Iterator[Metric]:
        """Give a number for each model, and their sum."""
        values = {model: read(model) for model in self._service.models.names}
        family = kind(f"s1rt_model_{name}", text, labels=["model"])
        for model, value in values.items():
            family.add_metric([model], value)
        yield from (kind(f"s1rt_{name}", text, sum(values.values())), family)

    def _histogram(self, name: str, text: str, *labels: str) -> Histogram:
        return Histogram(name, text, labels, buckets=_SECONDS, registry=self._registry)
