"""The manual matches the code, and dependencies between apps and subpackages run one way."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib import import_module
from itertools import combinations

import pytest
from django.apps import apps
from django.conf import settings
from django.core.management import get_commands

from figures.validation.codes import Code, NoteCode
from tests.support.processes import PROJECT_ROOT

MANUAL = "\n".join(page.read_text() for page in (PROJECT_ROOT / "docs").glob("*.md"))
SOURCE = {
    path: path.read_text() for app in ("portal", "registry", "figures") for path in (PROJECT_ROOT / app).rglob("*.py")
}


def find_in_source(pattern):
    return {match for text in SOURCE.values() for match in re.findall(pattern, text)}


PUBLIC_NAMES = {
    "error codes": list(Code),
    "note codes": list(NoteCode),
    "problem codes": find_in_source(r'ProblemError\(\s*\d+,\s*"(\w+)"'),
    "commands": [name for name, app in get_commands().items() if app in settings.PORTAL_APPS],
    "settings": find_in_source(r"FIGURE_PORTAL_[A-Z_]+|DATABASE_URL"),
    "metrics": find_in_source(r'"(figure_portal_\w+)"'),
}


@pytest.mark.parametrize("names", PUBLIC_NAMES.values(), ids=PUBLIC_NAMES)
def test_manual_documents_public_names(names):
    assert len(names) >= 5, "The pattern that finds these names no longer matches the source."
    assert [name for name in names if f"`{name}" not in MANUAL] == []


def build_reference_patterns(app):
    """Return regexes that match references to `app`: its modules, templates, tags, tables, URL names and commands."""
    routes = [route for name in ("urls", "api.urls") for route in import_module(f"{app}.{name}").urlpatterns]
    url_names = [route.name for route in routes if route.name]
    tables = [model._meta.db_table for model in apps.get_app_config(app).get_models()]
    commands = [name for name, owner in get_commands().items() if owner == app]
    return [
        rf"^\s*(from|import) {app}\b",
        rf"""["']{app}[./](?!example)\w""",
        rf"{{% load [^%]*\b{app}\b",
        rf"admin:{app}_",
        rf"\b({'|'.join(tables)})\b",
        rf"""(reverse\(|redirect\(|{{% url |MenuItem\(.*)["']({"|".join(url_names)})["']""",
        rf"""(== |in [({{\[].*)["']({"|".join(commands)})["']""",
    ]


def list_app_files(app):
    """Return the paths of the source files and templates of `app`, except the root URLconf, which names every app."""
    paths = [*(PROJECT_ROOT / app).rglob("*"), *(PROJECT_ROOT / "templates" / app).rglob("*")]
    if app == "portal":
        paths.remove(PROJECT_ROOT / "portal/urls.py")
        paths += (PROJECT_ROOT / "templates/unfold").rglob("*")
    return [path for path in paths if path.suffix in (".py", ".sql", ".html", ".txt", ".js")]


@pytest.mark.parametrize(("app", "later_app"), list(combinations(settings.PORTAL_APPS, 2)))
def test_app_does_not_reference_later_app(app, later_app):
    patterns = build_reference_patterns(later_app)
    references = []
    for path in list_app_files(app):
        text = path.read_text()
        references += [(path, match[0]) for pattern in patterns for match in re.finditer(pattern, text, re.MULTILINE)]
    assert references == []


def get_imported_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("app", settings.PORTAL_APPS)
def test_subpackage_imports_have_no_cycle(app):
    dependencies = defaultdict(set)
    for path in (PROJECT_ROOT / app).rglob("*.py"):
        subpackage = path.relative_to(PROJECT_ROOT / app).parts[0].removesuffix(".py")
        imported = {name.split(".")[1] for name in get_imported_names(SOURCE[path]) if name.startswith(f"{app}.")}
        dependencies[subpackage] |= imported - {subpackage}
    assert "models" in TopologicalSorter(dependencies).static_order()  # It raises CycleError, which names the cycle.


@pytest.mark.empty_database
def test_manual_python_example_runs(node):
    [example] = re.findall(r"```python\n(.*?)```", (PROJECT_ROOT / "docs/sending.md").read_text(), re.DOTALL)
    environment = node.start().environment | {"FIGURE_PORTAL_KEY": node.run_checked("create_service", "router")}
    result = subprocess.run([sys.executable, "-c", example], env=environment, capture_output=True, text=True)
    assert result.stdout.startswith("41.07 ESTIMATED"), result.stderr
