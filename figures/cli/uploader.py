"""Send batches concurrently, and keep an accurate count of stored figures even after an error or a signal."""

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import msgspec

from figures.cli.batches import UploadBatch
from figures.intake.parsing import JSON_LINES_CONTENT_TYPE
from figures.validation.codes import Outcome
from portal import timeouts
from portal.cli.client import APIClient, RetryState

MAX_IN_FLIGHT_BATCHES = 3
GIL_SWITCH_INTERVAL_SECONDS = 0.0001  # By default, an upload thread waits 5 ms for the GIL after each system call.

type DecisionList = list[Any]  # Instances of the uploader's `decision_type`.
type ResultCallback = Callable[[UploadBatch, DecisionList], None]


class _BatchResponse[DecisionT](msgspec.Struct):
    results: list[DecisionT]
    accepted: int
    blocked: int
    rejected: int


@dataclass
class _Upload:
    batch: UploadBatch
    retry_state: RetryState = field(default_factory=RetryState)
    future: Future[DecisionList] = field(default_factory=Future)
    is_counted: bool = False

    @property
    def has_succeeded(self) -> bool:
        return self.future.done() and not self.future.exception()


class BatchUploader:
    """Posts each batch to `path` on its own thread, while the main thread reads input and reports results in order.

    Each decision is decoded as `decision_type`. The upload threads update `outcome_counts`, because a signal handler
    can't interrupt them.
    """

    def __init__(self, client: APIClient, path: str, outcome_counts: Counter[str], decision_type: type) -> None:
        self._client, self._path, self._outcome_counts = client, path, outcome_counts
        self._decode_response = msgspec.json.Decoder(_BatchResponse[decision_type]).decode  # type: ignore[valid-type]
        self._unreported_uploads: deque[_Upload] = deque()
        self._count_lock = threading.Lock()
        self.replayed_counts: Counter[str] = Counter()  # File name -> number of figures that were already stored.
        self.last_batch: UploadBatch | None = None

    @property
    def unconfirmed_batches(self) -> list[UploadBatch]:
        """The batches that the portal may have stored, but for which no valid response arrived."""
        return [
            upload.batch
            for upload in self._unreported_uploads
            if upload.retry_state.unconfirmed_count and not upload.is_counted
        ]

    def send_batches(self, batches: Iterable[UploadBatch], on_result: ResultCallback) -> None:
        """Send `batches`, and call `on_result` for each in input order, on the calling thread.

        If an upload fails or `batches` raises, start no more uploads and re-raise the error. After a signal, wait at
        most `timeouts.CLIENT_SHUTDOWN` seconds for those in flight. The client is stopped in every case.
        """
        sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
        try:
            for batch in batches:
                self._wait_until_sendable(batch)
                self._raise_if_failed()
                self._start_upload(batch)
                self._report_results(on_result)
            self._wait_for_uploads()
        except Exception:
            self._wait_for_uploads()  # Unlike a signal, an error in later input does not abandon the uploads in flight.
            raise
        finally:
            self._client.stop()
            wait([upload.future for upload in self._unreported_uploads], timeouts.CLIENT_SHUTDOWN)
            self._report_results(on_result)

    def _wait_until_sendable(self, batch: UploadBatch) -> None:
        """Wait for the uploads that must precede `batch`, and for those that would exceed `MAX_IN_FLIGHT_BATCHES`."""
        for index, upload in enumerate(self._unreported_uploads):
            exceeds_limit = len(self._unreported_uploads) - index >= MAX_IN_FLIGHT_BATCHES
            if exceeds_limit or not batch.can_send_concurrently_with(upload.batch):
                upload.future.result()

    def _raise_if_failed(self) -> None:
        for upload in self._unreported_uploads:
            if upload.future.done():
                upload.future.result()

    def _start_upload(self, batch: UploadBatch) -> None:
        self.last_batch = batch
        upload = _Upload(batch)
        self._unreported_uploads.append(upload)
        # An executor's threads are not daemons, so an unresponsive portal would keep the process alive.
        threading.Thread(target=self._run_upload, args=[upload], daemon=True).start()

    def _wait_for_uploads(self) -> None:
        """Wait for each upload in order, and raise the first failure."""
        for upload in self._unreported_uploads:
            upload.future.result()

    def _report_results(self, on_result: ResultCallback) -> None:
        """Report uploads up to the first that is pending or failed, so that the output has no gaps."""
        while self._unreported_uploads and self._unreported_uploads[0].has_succeeded:
            upload = self._unreported_uploads.popleft()
            on_result(upload.batch, upload.future.result())

    def _run_upload(self, upload: _Upload) -> None:
        try:
            upload.future.set_result(self._post_batch(upload))
        except Exception as error:
            upload.future.set_exception(error)

    def _post_batch(self, upload: _Upload) -> DecisionList:
        """Send the batch with retries, update the counts, and return the decisions."""
        batch = upload.batch
        headers = {"Content-Type": JSON_LINES_CONTENT_TYPE, "Idempotency-Key": batch.idempotency_key}
        response = self._client.fetch_response(
            "POST", self._path, upload.retry_state, content=batch.body, headers=headers
        )
        try:
            body = self._decode_response(response.content)
        except msgspec.DecodeError:
            raise self._client.build_unexpected_response_error() from None
        if len(body.results) != len(batch.figures):
            raise self._client.build_unexpected_response_error()
        with self._count_lock:
            self._outcome_counts.update({outcome: getattr(body, outcome) for outcome in Outcome})
            upload.is_counted = True
            # After an unconfirmed attempt, a replay may be of this run's own request, so it is not counted.
            if "idempotent-replayed" in response.headers and not upload.retry_state.unconfirmed_count:
                self.replayed_counts[batch.figures[0].file_name] += len(batch.figures)
        return body.results
