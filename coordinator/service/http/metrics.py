"""What `/metrics` reports. Every label's values are few: none comes from a request."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...control.supervision.supervisor import Supervisor
from ...model.errors import FailureKind
from ...model.status import State, Status

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, supervisor: Supervisor, snapshot: Callable[[], tuple[Status, int]]) -> None:
        """`snapshot` gives the status and the calls in flight."""
        self._supervisor, self._snapshot = supervisor, snapshot
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, registry=self.registry)
        self.failures = counter("coordinator_failures", "Failures of the group.", ["kind"])
        self.requests = counter(
            "coordinator_requests",
            "Calls and streams, by the status of their answer.",
            ["method", "code"],
        )
        self.latency = Histogram(
            "coordinator_call_duration_seconds",
            "From a request's arrival to its answer, or to the end of its stream.",
            ["method"],
            registry=self.registry,
            buckets=_BUCKETS,
        )
        self.takeovers = counter("coordinator_takeovers", "Restarts by a standby.")
        self.standby_failures = counter(
            "coordinator_standby_failures", "Failures of groups other than the current one."
        )
        self.reloads = counter("coordinator_reloads", "Reloads, by outcome.", ["outcome"])
        for outcome in ("done", "failed"):
            self.reloads.labels(outcome)
        for kind in FailureKind:
            self.failures.labels(kind.value)  # A rate needs the zero before the first failure.

    def collect(self) -> Iterator[Metric]:
        (status, in_flight), restarts = self._snapshot(), self._supervisor.restarts
        state = GaugeMetricFamily("coordinator_state", "1 for the current state.", labels=["state"])
        for name in get_args(State):
            state.add_metric([name], float(name == status.state))
        yield state
        states = ["parked" if each.parked else each.state for each in self._supervisor.standbys]
        standbys = GaugeMetricFamily("coordinator_standbys", "Standby groups.", labels=["state"])
        for kind in ("starting", "parked", "ready"):
            standbys.add_metric([kind], states.count(kind))
        yield standbys
        help = "Each phase of the latest start."
        phases = GaugeMetricFamily("coordinator_phase_duration_seconds", help, labels=["phase"])
        for name, seconds in status.timings.items():
            phases.add_metric([name], seconds)
        yield phases
        help = "Time that each rank of the latest group has waited for others."
        waits = CounterMetricFamily("coordinator_rank_wait_seconds", help, labels=["rank"])
        help = "The share of the others' time that a straggler costs; 0 for any other rank."
        costs = GaugeMetricFamily("coordinator_straggler_cost_ratio", help, labels=["rank"])
        for each in status.ranks:
            waits.add_metric([str(each.rank)], each.waited)
            costs.add_metric([str(each.rank)], status.stragglers.get(each.rank, 0.0))
        yield from (waits, costs)
        if (share := status.all_reduce_share) is not None:
            help = "The share of torch's all-reduces that took the fast path."
            yield GaugeMetricFamily("coordinator_fast_all_reduce_ratio", help, share)
        yield GaugeMetricFamily("coordinator_ranks", "Ranks in the group.", len(status.ranks))
        yield GaugeMetricFamily("coordinator_calls_in_flight", "Queued or running.", in_flight)
        yield CounterMetricFamily("coordinator_restarts", "Restarts of the group.", restarts)
