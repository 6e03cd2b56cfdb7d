"""API views for the verifier key, checkpoints, consistency proofs, receipts, evidence packs and the feed."""

from typing import Annotated, Any
from uuid import UUID

from django.http import HttpResponse, StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from msgspec import Meta, Raw, Struct
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from figures.integrity.evidence import download_evidence_pack
from figures.integrity.formats import to_base64
from figures.integrity.log import (
    LOG_ENTRY_TYPES,
    decode_feed_cursor,
    encode_feed_cursor,
    get_log_size,
    read_log_entries,
)
from figures.integrity.receipts import PLAIN_TEXT_CONTENT_TYPE, download_receipt, get_latest_checkpoint, get_log_signer
from figures.integrity.tree import MerkleTree
from portal.api.schema import build_problem_responses
from portal.api.serializers import StrictSerializer
from portal.api.views import PortalAPIView
from portal.http.problems import ErrorItem, ProblemError
from portal.roles import ALL_ROLES, AUDITOR_ROLES
from portal.utils.times import QueryDateTimeField

MAX_FEED_SCAN_ENTRIES = 20_000  # entries scanned per request for a caller who cannot read every entry type

HISTORY_ALTERED_RESPONSES = build_problem_responses({409: "The stored history does not match its seals."})
PLAIN_TEXT_RESPONSES: dict[Any, Any] = {(200, "text/plain"): OpenApiTypes.STR, **HISTORY_ALTERED_RESPONSES}


def _build_query_error(pointer: str, issue: str) -> ProblemError:
    error = ErrorItem("invalid", pointer, issue)
    return ProblemError(400, "invalid_query", "The query parameters are invalid. See `errors`.", errors=[error])


class VerifierKeyAPIView(PortalAPIView):
    read_roles = ALL_ROLES

    @extend_schema(summary="Read the log's verifier key", responses=PLAIN_TEXT_RESPONSES)
    def get(self, request: Request) -> HttpResponse:
        return HttpResponse(f"{get_log_signer().key}\n", PLAIN_TEXT_CONTENT_TYPE)


class CheckpointAPIView(PortalAPIView):
    read_roles = ALL_ROLES

    @extend_schema(summary="Read the newest signed checkpoint", responses=PLAIN_TEXT_RESPONSES)
    def get(self, request: Request) -> HttpResponse:
        return HttpResponse(get_latest_checkpoint().note, PLAIN_TEXT_CONTENT_TYPE)


class ConsistencyQuerySerializer(StrictSerializer):
    old = serializers.IntegerField(min_value=0, help_text="The size of an earlier checkpoint.")
    new = serializers.IntegerField(min_value=0, help_text="The size of a later checkpoint.")


class Consistency(Struct):
    proof: Annotated[list[str], Meta(description="Hashes in base64, in the order of RFC 6962.")]


class ConsistencyProofAPIView(PortalAPIView):
    read_roles = ALL_ROLES

    @extend_schema(
        summary="Prove that a later tree begins with an earlier one",
        parameters=[ConsistencyQuerySerializer],
        responses={200: Consistency, **HISTORY_ALTERED_RESPONSES},
    )
    def get(self, request: Request) -> Response:
        query, size = self.parse_query(ConsistencyQuerySerializer), get_latest_checkpoint().size
        if query["new"] > size:
            raise _build_query_error(
                "/new", f"`new` must not exceed the log size, {size}. A larger checkpoint is from a different history."
            )
        if query["old"] > query["new"]:
            raise _build_query_error("/old", "`old` must not exceed `new`.")
        proof = MerkleTree(query["new"]).build_consistency_proof(query["old"])
        return Response(Consistency([to_base64(node_hash) for node_hash in proof]))


class ReceiptDownloadAPIView(PortalAPIView):
    read_roles = ALL_ROLES

    @extend_schema(
        summary="Download a decision's receipt, a C2SP tlog-proof",
        responses=PLAIN_TEXT_RESPONSES | build_problem_responses({410: "The submission was erased."}),
    )
    def get(self, request: Request, id: UUID) -> HttpResponse:
        return download_receipt(id, service_id=self.caller.service_id)


class EvidenceQuerySerializer(StrictSerializer):
    since = QueryDateTimeField(required=False, help_text="A time or a date. Defaults to the start of the history.")
    until = QueryDateTimeField(required=False, help_text="Exclusive. Defaults to, and is capped at, now.")


class EvidenceDownloadAPIView(PortalAPIView):
    read_roles = AUDITOR_ROLES

    @extend_schema(
        summary="Download a period's evidence pack",
        parameters=[EvidenceQuerySerializer],
        responses={(200, "application/zip"): OpenApiTypes.BINARY, **HISTORY_ALTERED_RESPONSES},
    )
    def get(self, request: Request) -> StreamingHttpResponse:
        query = self.parse_query(EvidenceQuerySerializer)
        since, until = query.get("since"), query.get("until")
        if since and until and until < since:
            raise _build_query_error("/until", "`until` must not be earlier than `since`.")
        return download_evidence_pack(since, until, actor=self.caller.person)


class FeedQuerySerializer(StrictSerializer):
    after = serializers.CharField(required=False, help_text="The `cursor` of the previous response.")
    limit = serializers.IntegerField(min_value=1, max_value=10_000, default=1000)


class FeedEntry(Struct):
    index: int
    type: Annotated[str, Meta(extra_json_schema={"enum": [entry_type.name for entry_type in LOG_ENTRY_TYPES]})]
    data: Annotated[Any, Meta(extra_json_schema={"type": "object"})]


class Feed(Struct):
    results: list[FeedEntry]
    cursor: str
    more: Annotated[bool, Meta(description="Whether to request the next page now, even if `results` is empty.")]


class FeedAPIView(PortalAPIView):
    read_roles = ALL_ROLES

    @extend_schema(
        summary="Follow every entry, oldest first",
        parameters=[FeedQuerySerializer],
        responses={
            200: Feed,
            **build_problem_responses({409: "A restore has replaced the history that this cursor is from."}),
        },
    )
    def get(self, request: Request) -> Response:
        query, caller = self.parse_query(FeedQuerySerializer), self.caller
        start = decode_feed_cursor(query["after"]) if "after" in query else 0
        readable_types = [
            entry_type for entry_type in LOG_ENTRY_TYPES if not entry_type.readers.isdisjoint(caller.roles)
        ]
        can_read_all = len(readable_types) == len(LOG_ENTRY_TYPES)
        log_size, limit = get_log_size(), query["limit"]
        stop = min(start + (limit if can_read_all else MAX_FEED_SCAN_ENTRIES), log_size)
        page = read_log_entries(start, stop, limit=limit, types=readable_types, service_id=caller.service_id)
        results = [FeedEntry(entry.index, entry.type.name, Raw(entry.data)) for entry in page.entries]
        return Response(Feed(results, encode_feed_cursor(page.next_index), more=page.next_index < log_size))
