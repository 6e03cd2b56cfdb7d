"""URLs of the OpenAPI schema and its Swagger UI, which need no authentication."""

from django.urls import path
from drf_spectacular.renderers import OpenApiJsonRenderer
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerSplitView
from rest_framework.permissions import AllowAny

PUBLIC_ACCESS = {"authentication_classes": [], "permission_classes": [AllowAny]}

urlpatterns = [
    path("schema", SpectacularAPIView.as_view(renderer_classes=[OpenApiJsonRenderer], **PUBLIC_ACCESS), name="schema"),
    path("docs", SpectacularSwaggerSplitView.as_view(**PUBLIC_ACCESS), name="docs"),
]
