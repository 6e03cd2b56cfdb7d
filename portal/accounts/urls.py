from django.contrib import admin
from django.urls import path

from portal.accounts.sso.views import SignInLinkView, SSOCallbackView, SSOStartView
from portal.accounts.views import OwnPasswordChangeView, SecretView

urlpatterns = [
    path("sso/", SSOStartView.as_view(), name="sso"),
    path("sso/callback/", SSOCallbackView.as_view(), name="sso_callback"),
    path("login/link/", SignInLinkView.as_view(), name="sign_in_link"),
    path("password_change/", admin.site.admin_view(OwnPasswordChangeView.as_view())),
    path("secrets/<uuid:id>/", SecretView.as_view(), name="secret"),
]
