from django.urls import path

from registry.views.approvals import ChangeApproveView, ChangeImpactView
from registry.views.changes import ChangeDetailView, ChangeEditView, ChangeListView
from registry.views.revisions import RevisionCompareView, RevisionDetailView, RevisionListView

urlpatterns = [
    path("changes/", ChangeListView.as_view(), name="changes"),
    path("changes/<int:id>/", ChangeDetailView.as_view(), name="change"),
    path("changes/<int:id>/edit/", ChangeEditView.as_view(), name="change_details"),
    path("changes/<int:id>/impact/", ChangeImpactView.as_view(), name="impact"),
    path("changes/<int:id>/approve/", ChangeApproveView.as_view(), name="approve"),
    path("revisions/", RevisionListView.as_view(), name="revisions"),
    path("revisions/compare/", RevisionCompareView.as_view(), name="compare"),
    path("revisions/<int:number>/", RevisionDetailView.as_view(), name="revision"),
]
