"""Keyset pagination and reproducible sampling of rows.

Each page starts below the last primary key of the previous page, so the cost of a page does not depend on its depth.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, takewhile
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import BinaryField, Func, QuerySet, TextField, Value
from django.db.models.functions import Concat

MAX_PAGE_BYTES = 4 * 1024 * 1024
DEFAULT_SAMPLE_SIZE = 25
MAX_SAMPLE_SIZE = 1000
MAX_SEED_LENGTH = 100

# `fetch_rows(before, limit)` returns up to `limit` rows in descending `pk` order, with `pk < before` unless `before` is
# None.
type RowFetcher = Callable[[Any, int], Sequence[Any]]


class KeysetPage(NamedTuple):
    rows: Sequence[Any]
    cursor: Any  # The `before` argument for the next page, or None on the last page.


def make_queryset_fetcher(queryset: QuerySet[Any]) -> RowFetcher:
    def fetch_rows(before: Any, limit: int) -> list[Any]:
        remaining = queryset if before is None else queryset.filter(pk__lt=before)
        return list(remaining.order_by("-pk")[:limit])

    return fetch_rows


def make_list_fetcher(rows: Sequence[Any]) -> RowFetcher:
    """Return a fetcher over in-memory `rows`, which must be in descending `pk` order."""
    return lambda before, limit: [row for row in rows if before is None or row.pk < before][:limit]


def fetch_page(fetch_rows: RowFetcher, before: Any, page_size: int) -> KeysetPage:
    """Return up to `page_size` rows with a primary key below `before`, or the first page if `before` is None.

    If the rows have a `size_in_bytes` attribute, the page is truncated to `MAX_PAGE_BYTES`, but keeps at least one row.
    """
    rows = fetch_rows(before, page_size + 1)
    cumulative_bytes = accumulate(getattr(row, "size_in_bytes", 0) for row in rows[:page_size])
    row_count = max(len([*takewhile(lambda total: total <= MAX_PAGE_BYTES, cumulative_bytes)]), 1)
    return KeysetPage(rows[:row_count], rows[row_count - 1].pk if len(rows) > row_count else None)


def iter_pages(fetch_rows: RowFetcher, page_size: int) -> Iterator[Sequence[Any]]:
    """Yield all rows one page at a time, which bounds memory use and holds no transaction open between pages."""
    rows, cursor = fetch_page(fetch_rows, None, page_size)
    yield rows
    while cursor is not None:
        rows, cursor = fetch_page(fetch_rows, cursor, page_size)
        yield rows


def select_sample_ids(queryset: QuerySet[Any], seed: str, size: int) -> list[UUID]:
    """Return the `size` ids in `queryset` with the lowest SHA-256 of the string "<seed> <id>".

    Anyone who knows `seed` can reproduce the sample, even from an export. Adding or removing one row changes at most
    one id of the sample.
    """
    hash_input = Concat(Value(f"{seed} "), "id", output_field=TextField())
    digest = Func(hash_input, template="sha256(convert_to(%(expressions)s, 'UTF8'))", output_field=BinaryField())
    return list(queryset.order_by(digest).values_list("id", flat=True)[:size])
