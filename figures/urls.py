from django.urls import path

from figures.views.dashboard import DashboardView
from figures.views.decisions import FigureDryRunView, PayloadDownloadView, ReceiptDownloadView, SubmissionDetailView
from figures.views.erasures import ErasureDeclineView, ErasureListView, SubmissionEraseView
from figures.views.rejections import RejectionListView, UnresolvedListView
from figures.views.reports import EvidenceDownloadView, PeriodReportView, ReferenceView, SealListView
from figures.views.retractions import SubmissionBulkRetractView, SubmissionRetractView
from figures.views.submissions import ClaimDetailView, SubmissionListView

urlpatterns = [
    path("", DashboardView.as_view()),
    path("rejections/", RejectionListView.as_view(), name="rejections"),
    path("unresolved/", UnresolvedListView.as_view(), name="unresolved"),
    path("claim/", ClaimDetailView.as_view(), name="claim"),
    path("submissions/retract/", SubmissionBulkRetractView.as_view(), name="retract"),
    path("submissions/<uuid:id>/retract/", SubmissionRetractView.as_view(), name="retract-one"),
    path("submissions/", SubmissionListView.as_view(), name="submissions"),
    path("submissions/<uuid:id>/", SubmissionDetailView.as_view(), name="submission"),
    path("submissions/<uuid:id>/payload/", PayloadDownloadView.as_view(), name="payload"),
    path("submissions/<uuid:id>/receipt/", ReceiptDownloadView.as_view(), name="receipt"),
    path("submissions/<uuid:id>/erase/", SubmissionEraseView.as_view(), name="erase"),
    path("submissions/<uuid:id>/erase/decline/", ErasureDeclineView.as_view(), name="decline-erasure"),
    path("erasures/", ErasureListView.as_view(), name="erasures"),
    path("report/", PeriodReportView.as_view(), name="report"),
    path("report/evidence/", EvidenceDownloadView.as_view(), name="evidence"),
    path("seals/", SealListView.as_view(), name="seals"),
    path("try/", FigureDryRunView.as_view(), name="try"),
    path("reference/", ReferenceView.as_view(), name="reference"),
]
