"""What `/metrics` gives."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SIZES = [2**power for power in range(9)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        by_route, by_model = ["model", "route"], ["model"]
        requests = Counter("optimize_requests", "Requests answered.", [*by_route, "status"], registry=registry)
        seconds = Histogram(
            "optimize_request_seconds",
            "From a request to its last byte.",
            by_route,
            registry=registry,
            buckets=_SECONDS,
        )
        items = Counter("optimize_items", "Items that were given a result.", by_model, registry=registry)
        # Every request asks for these by its labels.
        self.requests, self.seconds, self.items = cache(requests.labels), cache(seconds.labels), cache(items.labels)
        self.batch_size = Histogram(
            "optimize_batch_size", "Items in a batch, or texts in a step.", by_model, registry=registry, buckets=_SIZES
        )
        self.queue_depth = Gauge("optimize_queue_depth", "Items that wait for a batch.", by_model, registry=registry)
        self.release = Gauge("optimize_release_info", "The release in use.", ["model", "digest"], registry=registry)
        self.reloads = Counter(
            "optimize_reloads", "New releases, taken or refused.", ["model", "outcome"], registry=registry
        )
