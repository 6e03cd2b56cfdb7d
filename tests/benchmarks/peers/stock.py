"""Peer 1: the intake built the way the Django and DRF tutorials would build it."""

import os

import django
from django.conf import settings

settings.configure(
    SECRET_KEY="bench",
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    USE_TZ=True,
    DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
    INSTALLED_APPS=[
        "django.contrib.auth",
        "django.contrib.contenttypes",
        "django.contrib.sessions",
        "django.contrib.messages",
        "rest_framework",
        "rest_framework.authtoken",
        "simple_history",
        "stock_app",
    ],
    MIDDLEWARE=[
        "django.middleware.security.SecurityMiddleware",
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
        "django.middleware.clickjacking.XFrameOptionsMiddleware",
        "simple_history.middleware.HistoryRequestMiddleware",
    ],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": "stock",
            "USER": "postgres",
            "CONN_MAX_AGE": None,
            "HOST": "127.0.0.1",
            "PORT": os.environ["PEER_PG_PORT"],
        }
    },
)
django.setup()

import vocabulary
from django.contrib.auth.models import User
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import transaction
from django.urls import path
from rest_framework import serializers as s
from rest_framework.authentication import TokenAuthentication
from rest_framework.authtoken.models import Token
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response
from rest_framework.views import APIView
from stock_app.models import Baseline, Figure, Label, Method, Rejection


class WindowSerializer(s.Serializer):
    since = s.DateTimeField()
    until = s.DateTimeField()
    tz = s.CharField(required=False)


class BasisSerializer(s.Serializer):
    method = s.SlugRelatedField("slug", queryset=Method.objects.all())
    rows = s.IntegerField(min_value=0)
    window = WindowSerializer(required=False)
    evidence_ref = s.CharField(required=False)
    reason = s.CharField(required=False)


class BaselineSerializer(s.Serializer):
    kind = s.SlugRelatedField("slug", queryset=Baseline.objects.all())
    desc = s.CharField()


class FigureSerializer(s.Serializer):
    usd = s.DecimalField(40, 20, allow_null=True)
    estimated = s.BooleanField()
    unpriced = s.BooleanField()
    verdict = s.ChoiceField(["PROVEN", "ESTIMATED", "UNPROVABLE"])
    basis = BasisSerializer()
    baseline = BaselineSerializer()
    unpriced_excluded = s.IntegerField(min_value=0)
    excluded_rows = s.IntegerField(min_value=0, required=False)
    approximations = s.SlugRelatedField("slug", queryset=Label.objects.all(), many=True)
    reference = s.CharField(required=False)

    def validate(self, f):
        basis, method = f["basis"], f["basis"]["method"]
        broken = vocabulary.broken_rules(
            f["verdict"],
            method.proven_capable,
            [x.slug for x in method.labels.all()],
            f["baseline"]["kind"].sentence,
            f["baseline"]["desc"],
            basis.get("evidence_ref"),
            basis.get("reason"),
            [x.slug for x in f["approximations"]],
        )
        if broken:
            raise s.ValidationError(broken)
        return f


def submit(user, payload):
    serializer = FigureSerializer(data=payload)
    if not serializer.is_valid():
        row = Rejection.objects.create(service=user, payload=payload, errors=serializer.errors)
        return {"id": row.id, "outcome": "rejected", "violations": serializer.errors}
    f = serializer.validated_data
    row = Figure.objects.create(
        service=user,
        usd=None if f["verdict"] == "UNPROVABLE" else f["usd"],
        verdict=f["verdict"],
        method=f["basis"]["method"],
        baseline=f["baseline"]["kind"],
        rows=f["basis"]["rows"],
        unpriced_excluded=f["unpriced_excluded"],
        approximations=[x.slug for x in f["approximations"]],
        payload=payload,
    )
    return {"id": row.id, "outcome": "accepted", "figure": serializer.data}


class Bearer(TokenAuthentication):
    keyword = "Bearer"


class Figures(APIView):
    authentication_classes = [Bearer]
    permission_classes = [IsAuthenticated]

    @transaction.atomic
    def post(self, request):
        if isinstance(request.data, list):
            return Response({"results": [submit(request.user, one) for one in request.data]})
        result = submit(request.user, request.data)
        return Response(result, 201 if result["outcome"] == "accepted" else 422)


urlpatterns = [path("api/v1/figures", Figures.as_view()), path("api/v1/figures/batch", Figures.as_view())]
app = get_wsgi_application()

if __name__ == "__main__":
    call_command("migrate", "auth", verbosity=0)
    call_command("migrate", run_syncdb=True, verbosity=0)
    labels = {slug: Label.objects.create(slug=slug) for slug in vocabulary.LABELS}
    for slug, (capable, mandatory) in vocabulary.METHODS.items():
        Method.objects.create(slug=slug, proven_capable=capable).labels.set([labels[x] for x in mandatory])
    for slug, sentence in vocabulary.BASELINES.items():
        Baseline.objects.create(slug=slug, sentence=sentence)
    Token.objects.create(user=User.objects.create(username="svc"), key="benchkey")
