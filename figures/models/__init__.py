from figures.models.index import (
    Claim,
    ClaimAttempt,
    IndexQueueItem,
    Posting,
    PostingList,
    Rollup,
    RollupGrain,
    Standing,
    SubmissionStatus,
)
from figures.models.intake import IdempotencyRecord, RateLimitWindow, RejectionSignature
from figures.models.integrity import LogSegment, Seal, TileRun, TreeHead
from figures.models.submissions import Erasure, ErasureRequest, Retraction, Submission, SubmissionGroup

__all__ = [
    "Claim",
    "ClaimAttempt",
    "Erasure",
    "ErasureRequest",
    "IdempotencyRecord",
    "IndexQueueItem",
    "LogSegment",
    "Posting",
    "PostingList",
    "RateLimitWindow",
    "RejectionSignature",
    "Retraction",
    "Rollup",
    "RollupGrain",
    "Seal",
    "Standing",
    "Submission",
    "SubmissionGroup",
    "SubmissionStatus",
    "TileRun",
    "TreeHead",
]
