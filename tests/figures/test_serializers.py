"""Every standard DRF validation hook on `FigureSerializer` applies to submitted figures."""

import pytest
from django.core.validators import MaxValueValidator, MinLengthValidator
from rest_framework import serializers

from figures.validation import validator
from figures.validation.codes import Code
from figures.validation.fields import AmountField
from figures.validation.serializers import BasisSerializer, FigureSerializer, GuardResultSerializer
from figures.validation.validator import get_validator
from portal.api.fields import StrictCharField, StrictListField
from tests.factories import PASSING_GUARD, get_error_pairs, make_figure


def reject_estimated(values):
    if values.get("estimated"):
        raise serializers.ValidationError("`estimated` must be false.")


class CustomBasisSerializer(BasisSerializer):
    def validate(self, attrs):
        if attrs["rows"] == 13:
            raise serializers.ValidationError({"rows": "`rows` must not be 13."}, Code.OUT_OF_RANGE)
        return attrs


class CustomGuardSerializer(GuardResultSerializer):
    def validate_params(self, params):
        if "todo" in params:
            raise serializers.ValidationError("`params` must not contain `todo`.")
        return params


class CustomFigureSerializer(FigureSerializer):
    usd = AmountField(validators=[MaxValueValidator(1000)])
    basis = CustomBasisSerializer(required=True)
    approximations = StrictListField(StrictCharField(validators=[MinLengthValidator(3)]), max_length=64)
    guards = StrictListField(CustomGuardSerializer(), max_length=32)
    contact = serializers.EmailField(required=False)

    class Meta:
        validators = [reject_estimated]

    def validate_reference(self, reference):
        if " " in reference:
            raise serializers.ValidationError("`reference` must not contain spaces.")
        return reference.lower()

    def validate(self, attrs):
        if attrs.get("excluded_rows", 0) > attrs["basis"]["rows"]:
            raise serializers.ValidationError({"excluded_rows": "`excluded_rows` exceeds `basis.rows`."})
        return attrs


@pytest.fixture(autouse=True)
def use_custom_serializer(monkeypatch):
    monkeypatch.setattr(validator, "FigureSerializer", CustomFigureSerializer)
    get_validator.cache_clear()
    yield
    get_validator.cache_clear()


@pytest.mark.parametrize(
    ("figure", "code", "pointer"),
    [
        pytest.param(make_figure(usd=1001), "invalid", "/usd", id="field validator"),
        pytest.param(make_figure(approximations=["ab"]), "invalid", "/approximations/0", id="list item validator"),
        pytest.param(make_figure(reference="a b"), "invalid", "/reference", id="validate_field"),
        pytest.param(
            make_figure(guards=[PASSING_GUARD | {"params": {"todo": 1}}]),
            "invalid",
            "/guards/0/params",
            id="nested validate_field",
        ),
        pytest.param(make_figure(basis__rows=13), "out_of_range", "/basis/rows", id="nested validate"),
        pytest.param(make_figure(excluded_rows=999), "invalid", "/excluded_rows", id="validate"),
        pytest.param(make_figure(estimated=True), "invalid", "", id="Meta.validators"),
        pytest.param(make_figure(contact="nobody"), "invalid", "/contact", id="DRF field"),
    ],
)
def test_drf_validation_hook_rejects_figure_with_pointer(actors, figure, code, pointer):
    decision = actors.router.send(figure)
    assert get_error_pairs(decision) == {(code, pointer)}
    assert actors.auditor.admin_client.get(f"/admin/submissions/{decision['id']}/").status_code == 200


def test_decision_uses_value_returned_by_hook(actors):
    decision = actors.router.send(make_figure(reference="REC-1", contact="a@example.com"))
    assert decision["outcome"] == "accepted"
    assert decision["reference"] == "rec-1"


def test_field_error_skips_validate_but_not_rules(actors):
    decision = actors.router.send(make_figure(basis__rows="x", excluded_rows=999, approximations=[]))
    assert get_error_pairs(decision) == {("wrong_type", "/basis/rows"), ("label_dropped", "/approximations")}
