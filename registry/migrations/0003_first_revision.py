import json
from importlib.resources import files
from typing import Any

from django.db import migrations


def publish(apps: Any, schema_editor: Any) -> None:
    document = json.loads(files("registry").joinpath("revision_1.json").read_bytes())
    touched = []
    for kind in ("methods", "baselines", "labels", "guards"):
        model = apps.get_model("registry", kind.removesuffix("s"))
        defaults: dict[str, Any] = {"former_sentences": []} if kind == "baselines" else {}
        model.objects.bulk_create(model(**defaults, **values) for values in document[kind])
        touched += [f"{kind}/{values['id']}" for values in document[kind]]
    apps.get_model("registry", "Revision").objects.create(
        number=1,
        document=document,
        touched=touched,
        author="the portal",
        approvers=[],
        reason="The registries that the portal starts with.",
    )


class Migration(migrations.Migration):
    dependencies = [("registry", "0002_triggers")]

    operations = [migrations.RunPython(publish)]
