"""Engines' counters for Prometheus. docs/metrics.md lists the series."""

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
    "errors": "Failures: of transfers for an engine or a peer, of slices for a NIC",
    "retries": "Slices sent again after a rail failed",
    "bytes_written": "Bytes of successful writes",
    "bytes_read": "Bytes of successful reads",
    "bytes_sent": "User data sent, peers' reads included",
    "bytes_received": "User data received, peers' writes included",
    "slices": "Slices carried",
    "notifications": "Notifications received",
}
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
            series.gauge("engine_info", "Always 1", {**engine, "version": report["version"]}, 1)
            series.counters("engine", engine, report["counters"])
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
        return iter(series.families.values())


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
        self.families: dict[str, Metric] = {}
        self._places: dict[tuple[str, ...], int] = {}

    def gauge(self, name: str, text: str, labels: _Labels, value: float) -> None:
        self._add(self._family(name, text, "gauge"), "", labels, value, sum)

    def counters(self, scope: str, labels: _Labels, entry: _Entry) -> None:
        for key, text in _HELP.items():
            if key in entry:
                name = "_".join([scope, *reversed(key.split("_"))])  # the unit comes last
                self._add(self._family(name, text, "counter"), "_total", labels, entry[key], sum)

    def latency(self, scope: str, labels: _Labels, entry: _Entry) -> None:
        latency = entry.get("latency")
        if latency and latency["count"]:
            text = f"Latency of {'transfers' if scope == 'peer' else 'slices'} so far"
            family = self._family(f"{scope}_latency_seconds", text, "summary")
            self._add(family, "_count", labels, latency["count"], sum)
            for key, quantile in _QUANTILES.items():
                self._add(family, "", {**labels, "quantile": quantile}, latency[key], max)

    def _family(self, name: str, text: str, kind: str) -> Metric:
        if name not in self.families:
            self.families[name] = Metric(f"pyxfer_{name}", text, kind)
        return self.families[name]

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
