from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView

from portal.http.handlers import handle_bad_request, handle_forbidden, handle_not_found, handle_server_error
from portal.notifications.views import DeliveryListView
from portal.views import AuditTrailView, MetricsView

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("metrics", MetricsView.as_view()),
    path("api/v1/", include("portal.api.urls")),
    path("api/v1/", include("registry.api.urls")),
    path("api/v1/", include("figures.api.urls")),
    path("admin/audit/", AuditTrailView.as_view(), name="trail"),
    path("admin/portal/subscription/<int:id>/deliveries/", DeliveryListView.as_view(), name="deliveries"),
    # These come first, since they replace the admin site's index and password change views.
    path("admin/", include("portal.accounts.urls")),
    path("admin/", include("registry.urls")),
    path("admin/", include("figures.urls")),
    path("admin/", admin.site.urls),
]

handler400 = handle_bad_request
handler403 = handle_forbidden
handler404 = handle_not_found
handler500 = handle_server_error
