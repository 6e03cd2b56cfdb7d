"""Bar charts of daily counts, with sizes as percentages so that templates can draw them in HTML and CSS."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date, timedelta
from math import ceil

Y_AXIS_STEP_COUNT = 4
MAX_X_AXIS_TICKS = 8
AXIS_STEP_MULTIPLIERS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 60, 80, 100)


@dataclass
class ChartBar:
    """The counts of each series from `first_day` to `last_day` inclusive."""

    first_day: date
    last_day: date
    counts: Counter[str] = field(default_factory=Counter)
    axis_max: int = 1  # the count at the top of the chart

    @property
    def height(self) -> float:
        return compute_percentage(self.counts.total(), self.axis_max)

    @property
    def segments(self) -> list[tuple[str, int, float]]:
        """The (series name, count, height as a percentage) of each stacked segment."""
        return [(name, count, compute_percentage(count, self.axis_max)) for name, count in sorted(self.counts.items())]


def compute_percentage(count: int, total: int) -> float:
    """Return `count` as a percentage of `total` to one decimal place, or 0 if `total` is 0."""
    return round(100 * count / total, 1) if total else 0


def build_chart_bars(
    first_day: date, last_day: date, counts: Iterable[tuple[date, str, int]], max_bars: int
) -> list[ChartBar]:
    """Sum `counts`, which are (day, series name, count), into at most `max_bars` bars on a common y axis.

    Every day must be from `first_day` to `last_day` inclusive. The last bar may span fewer days than the others.
    """
    day_count = (last_day - first_day).days + 1
    days_per_bar = ceil(day_count / max_bars)
    bars = [
        ChartBar(first_day + timedelta(offset), min(first_day + timedelta(offset + days_per_bar - 1), last_day))
        for offset in range(0, day_count, days_per_bar)
    ]
    for day, series_name, count in counts:
        bars[(day - first_day).days // days_per_bar].counts[series_name] += count
    max_count = max(bar.counts.total() for bar in bars)
    axis_max = Y_AXIS_STEP_COUNT * _round_up_axis_step(ceil(max_count / Y_AXIS_STEP_COUNT))
    for bar in bars:
        bar.axis_max = axis_max
    return bars


def _round_up_axis_step(min_step: int) -> int:
    """Round `min_step` up to a power of 10 times one of `AXIS_STEP_MULTIPLIERS`."""
    unit = 10 ** max(len(str(min_step)) - 2, 0)
    return next(multiplier * unit for multiplier in AXIS_STEP_MULTIPLIERS if multiplier * unit >= min_step)


def get_y_axis_ticks(bars: list[ChartBar]) -> list[int]:
    """Return the counts that label the y axis, in descending order."""
    return [bars[0].axis_max * step // Y_AXIS_STEP_COUNT for step in range(Y_AXIS_STEP_COUNT, -1, -1)]


def get_x_axis_ticks(bars: list[ChartBar]) -> list[tuple[date, float]]:
    """Return the first day of evenly spaced bars, each with the bar's centre as a percentage of the chart's width."""
    stride = ceil(len(bars) / MAX_X_AXIS_TICKS)
    return [
        (bars[index].first_day, compute_percentage(2 * index + 1, 2 * len(bars)))
        for index in range(stride // 2, len(bars), stride)
    ]
