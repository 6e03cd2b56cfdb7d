"""The base class of the pages that read the submission index."""

from typing import Any

from django.http import HttpRequest, HttpResponseBase

from figures.indexing import refresh_index_for_read
from portal.admin.views import AdminView


class IndexedHistoryView(AdminView):
    """Processes the index queue first, so that counts and standings include every committed submission."""

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        refresh_index_for_read()
        return super().dispatch(request, *args, **kwargs)
