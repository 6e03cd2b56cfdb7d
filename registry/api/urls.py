from django.urls import path
from rest_framework.routers import SimpleRouter

from registry.api.views import ChangeViewSet, RegistryAPIView, UpcomingChangeListAPIView

router = SimpleRouter(trailing_slash=False, use_regex_path=False)
router.register("changes", ChangeViewSet, basename="change")

urlpatterns = [
    path("registry", RegistryAPIView.as_view()),
    *router.urls,
    path("upcoming", UpcomingChangeListAPIView.as_view()),
]
