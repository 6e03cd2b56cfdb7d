"""JSON log lines, which include the request id and exclude data supplied by clients."""

import logging
import traceback
from contextvars import ContextVar
from typing import Any

from pythonjsonlogger.msgspec import MsgspecFormatter

request_id_var: ContextVar[str | None] = ContextVar("request_id", default=None)


class JSONLogFormatter(MsgspecFormatter):
    def __init__(self) -> None:
        super().__init__(
            ["levelname", "name", "message"],
            rename_fields={"levelname": "level", "name": "logger", "exc_info": "traceback"},
            timestamp=True,
        )

    def add_fields(self, log_data: dict[str, Any], record: logging.LogRecord, message_dict: dict[str, Any]) -> None:
        super().add_fields(log_data, record, message_dict)
        log_data.pop("request", None)  # Django adds the request object, whose repr includes the query string.
        if request_id := request_id_var.get():
            log_data.setdefault("request_id", request_id)

    def formatException(self, exc_info: Any) -> str:
        """Format the traceback and type, but not the message: a database error can quote a row with its amount."""
        error_type, error, error_traceback = exc_info
        if error is None:
            return ""
        sqlstate = getattr(error.__cause__ or error, "sqlstate", None)
        return (
            "".join(traceback.format_tb(error_traceback))
            + error_type.__name__
            + (f" (SQLSTATE {sqlstate})" if sqlstate else "")
        )
