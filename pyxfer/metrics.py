"""Engines' counters for Prometheus. docs/metrics.md lists the series."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from pyxfer import _monitor
from pyxfer._extras import require

require("prometheus_client", "prometheus", __name__)

from prometheus_client import Metric  # noqa: E402
from prometheus_client.registry import Collector  # noqa: E402

__all__ = ["collector"]

_Entry = dict[str, Any]
_Labels = dict[str, str]

_HELP = {
    "transfers": "Outgoing transfers that succeeded",
    "errors": "Unsuccessful ends: of transfers for an engine or a peer, of slices for a NIC",
    "failures": "Transfers and arrivals that failed, other than by an abort",
    "retries": "Slices sent again after a rail failed",
    "bytes_written": "Bytes of successful writes",
    "bytes_read": "Bytes of successful reads",
    "bytes_sent": "User data sent, peers' reads included",
    "bytes_received": "User data received, peers' writes included",
    "slices": "Slices carried",
    "notifications": "Notifications received",
}
_USUAL_ENDS = ("ok", "revoked", "timed out", "peer lost", "sender failed")
_QUANTILES = {"p50": "0.5", "p90": "0.9", "p99": "0.99", "max": "1.0"}


def collector() -> Collector:
    """Return a collector of this process's engines, for a `prometheus_client` registry."""
    return _Collector(_monitor.own_reports)


class _Collector(Collector):
    def __init__(self, reports: Callable[[], list[_Entry]]) -> None:
        self._reports = reports

    def collect(self) -> Iterator[Metric]:
        series = _Series()
        for report in self._reports():
            # The address tells apart ranks that were given one name.
            engine = {"engine": report["name"], "address": report["address"]}
            is_frozen = report.get("frozen", False)
            series.gauge("engine_frozen", "Its process does not answer", engine, is_frozen)
            if is_frozen:
                continue
            series.gauge("engine_info", "Always 1", {**engine, "version": report["version"]}, 1)
            by_status = {"errors_by_status": report.get("errors_by_status")}
            series.counters("engine", engine, report["counters"] | by_status)
            _add_requests(series, engine, report)
            for transport in report["transports"]:
                series.latency("transport", {**engine, "transport": transport["name"]}, transport)
            for nic in report["nics"]:
                labels = {**engine, "transport": nic["transport"], "nic": nic["name"]}
                series.counters("nic", labels, nic)
                series.latency("nic", labels, nic)
            for peer in report["peers"]:
                _add_peer(series, engine, peer)
            for region in report["regions"]:
                labels = {**engine, "memory": region["memory"]}
                series.gauge(
                    "engine_registered_bytes", "Memory registered", labels, region["length"]
                )
        return series.finish()


def _add_requests(series: "_Series", engine: _Labels, report: _Entry) -> None:
    """A rank of the first release has none of these."""
    # From 0, as rate() does not see the step with which a series begins.
    arrivals = dict.fromkeys(_USUAL_ENDS, 0) | report.get("arrivals_by_status", {})
    for status, count in arrivals.items():
        series.counter("engine_arrivals", "Arrivals ended", engine | {"status": status}, count)
    for reason, count in report.get("refused_handshakes", {}).items():
        labels = engine | {"reason": reason}
        series.counter("engine_refused_handshakes", "Callers turned away", labels, count)
    for name, key in ("open_grants", "grants_by_wait"), ("waiting_transfers", "transfers_by_wait"):
        for wait, count in (report.get(key) or {"data": 0}).items():
            labels = engine | {"waits_for": wait}
            series.gauge(f"engine_{name}", "Unfinished, by what they wait for", labels, count)


def _add_peer(series: "_Series", engine: _Labels, peer: _Entry) -> None:
    labels = {**engine, "peer": peer["name"] or peer["address"], "direction": peer["direction"]}
    series.gauge("peer_connected", "Live connections", labels, peer["state"] == "connected")
    if peer["direction"] == "outgoing":
        series.counters("peer", labels, peer)
        series.latency("peer", labels, peer)
    for rail in peer["rails"]:
        if rail["state"] not in ("up", "failed"):
            continue
        path = {**labels, "transport": rail["transport"], "nic": rail["local"]}
        for state in ("up", "failed"):
            series.gauge(
                "peer_rails", "Rails by state", {**path, "state": state}, rail["state"] == state
            )


class _Series:
    """Merges values with the same labels, as two handles on one peer give."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}
        self._places: dict[tuple[str, ...], int] = {}
        self._errors: dict[tuple[str, tuple[tuple[str, str], ...]], Counter[str]] = {}

    def finish(self) -> Iterator[Metric]:
        for (name, labels), by_status in self._errors.items():
            for status, count in (by_status or {"timed out": 0}).items():  # a sum needs one
                self.counter(name, _HELP["errors"], dict(labels, status=status), count)
        return iter(self._families.values())

    def gauge(self, name: str, text: str, labels: _Labels, value: float) -> None:
        self._add(self._family(name, text, "gauge"), "", labels, value, sum)

    def counter(self, name: str, text: str, labels: _Labels, value: float) -> None:
        self._add(self._family(name, text, "counter"), "_total", labels, value, sum)

    def counters(self, scope: str, labels: _Labels, entry: _Entry) -> None:
        for key in filter(entry.__contains__, _HELP):
            name = "_".join([scope, *reversed(key.split("_"))])  # the unit comes last
            if key == "errors" and entry.get("errors_by_status") is not None:
                subject = name, tuple(labels.items())
                self._errors.setdefault(subject, Counter()).update(entry["errors_by_status"])
            else:
                self.counter(name, _HELP[key], labels, entry[key])

    def latency(self, scope: str, labels: _Labels, entry: _Entry) -> None:
        latency = entry.get("latency")
        if latency and latency["count"]:
            text = f"Latency of {'transfers' if scope == 'peer' else 'slices'} so far"
            family = self._family(f"{scope}_latency_seconds", text, "summary")
            self._add(family, "_count", labels, latency["count"], sum)
            for key, quantile in _QUANTILES.items():
                self._add(family, "", {**labels, "quantile": quantile}, latency[key], max)

    def _family(self, name: str, text: str, kind: str) -> Metric:
        if name not in self._families:
            self._families[name] = Metric(f"pyxfer_{name}", text, kind)
        return self._families[name]

    def _add(
        self,
        family: Metric,
        suffix: str,
        labels: _Labels,
        value: float,
        merge: Callable[[tuple[float, float]], float],
    ) -> None:
        name = family.name + suffix
        place = self._places.setdefault((name, *labels.values()), len(family.samples))
        if place == len(family.samples):
            family.add_sample(name, labels, float(value))
        else:
            sample = family.samples[place]
            family.samples[place] = sample._replace(value=merge((sample.value, value)))
