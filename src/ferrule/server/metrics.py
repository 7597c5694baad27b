"""What /metrics reports. Nothing here is touched for each token."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ferrule.runtime.replies import Usage

_SECONDS = 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("ferrule_requests", "Requests answered", ["route", "status"], registry=registry)
        self.under_way = Gauge("ferrule_requests_under_way", "Requests that run or wait", registry=registry)
        self.loaded = Gauge("ferrule_models_loaded", "Models in memory", registry=registry)
        self.loads = Counter("ferrule_model_loads", "Times that a model was loaded", ["model"], registry=registry)
        self.replies = Counter("ferrule_replies", "Replies, by how they ended", ["model", "end"], registry=registry)
        self._tokens = Counter("ferrule_tokens", "Tokens of finished replies", ["model", "kind"], registry=registry)
        self._generating = Counter(
            "ferrule_generation_seconds", "From each reply's first token to its last", ["model"], registry=registry
        )
        self._first_token = Histogram(
            "ferrule_first_token_seconds", "Until a first token", ["model"], registry=registry, buckets=_SECONDS
        )

    def record(self, model: str, usage: Usage) -> None:
        counts = {"prompt": usage.prompt_tokens, "cached": usage.cached_tokens, "generated": usage.completion_tokens}
        for kind, count in counts.items():
            self._tokens.labels(model, kind).inc(count)
        self._generating.labels(model).inc(usage.completion_seconds)
        self._first_token.labels(model).observe(usage.prompt_seconds)
