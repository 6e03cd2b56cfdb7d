from django.urls import path

from figures.api.views.intake import BatchCheckAPIView, BatchSubmitAPIView, FigureCheckAPIView, FigureSubmitAPIView
from figures.api.views.integrity import (
    CheckpointAPIView,
    ConsistencyProofAPIView,
    EvidenceDownloadAPIView,
    FeedAPIView,
    ReceiptDownloadAPIView,
    VerifierKeyAPIView,
)
from figures.api.views.submissions import (
    PayloadDownloadAPIView,
    RetractionCreateAPIView,
    SubmissionDetailAPIView,
    SubmissionEraseAPIView,
    SubmissionListAPIView,
    SummaryAPIView,
)

urlpatterns = [
    path("figures", FigureSubmitAPIView.as_view(), name="figure"),
    path("figures/batch", BatchSubmitAPIView.as_view(), name="batch"),
    path("figures/check", FigureCheckAPIView.as_view(), name="figure-check"),
    path("figures/batch/check", BatchCheckAPIView.as_view(), name="batch-check"),
    path("submissions", SubmissionListAPIView.as_view()),
    path("submissions/<uuid:id>", SubmissionDetailAPIView.as_view()),
    path("submissions/<uuid:id>/payload", PayloadDownloadAPIView.as_view()),
    path("submissions/<uuid:id>/receipt", ReceiptDownloadAPIView.as_view()),
    path("submissions/<uuid:id>/erase", SubmissionEraseAPIView.as_view()),
    path("log/key", VerifierKeyAPIView.as_view()),
    path("log/checkpoint", CheckpointAPIView.as_view()),
    path("log/consistency", ConsistencyProofAPIView.as_view()),
    path("evidence", EvidenceDownloadAPIView.as_view()),
    path("feed", FeedAPIView.as_view()),
    path("retractions", RetractionCreateAPIView.as_view()),
    path("summary", SummaryAPIView.as_view()),
]
