"""The Prometheus gauge for sealing lag."""

from collections.abc import Iterator

from django.db.models import Min
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from portal import clock
from portal.models import SealQueueItem
from portal.server.metrics import register_collector


def get_sealing_lag_seconds() -> float:
    """Return the age of the oldest unsealed row, or 0 if every row is sealed."""
    oldest_queued_at = SealQueueItem.objects.aggregate(oldest=Min("queued_at"))["oldest"]
    return max((clock.now() - oldest_queued_at).total_seconds(), 0) if oldest_queued_at else 0


class SealingLagCollector(Collector):
    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield GaugeMetricFamily(
            "figure_portal_sealing_lag_seconds", "Age of the oldest unsealed row.", get_sealing_lag_seconds()
        )


register_collector(SealingLagCollector())
