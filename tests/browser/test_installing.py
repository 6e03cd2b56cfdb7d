"""The package installs and serves from a wheel and from a git URL."""

import re
import subprocess
import sys

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.processes import PROJECT_ROOT, Node


def install_package(source, directory, find_program):
    """Install from `source`, "wheel" or "git", into a new virtual environment, and return the executable's path."""

    def run(*command):
        subprocess.run(command, check=True, cwd=directory)

    run(sys.executable, "-m", "venv", "venv")
    pip = directory / "venv/bin/pip"
    if source == "wheel":
        run(pip, "wheel", "-q", "--no-deps", PROJECT_ROOT)
        [package] = directory.glob("*.whl")
    else:
        run(find_program("git"), "clone", "-q", "--bare", PROJECT_ROOT, "origin.git")
        package = f"git+file://{directory}/origin.git"
    run(pip, "install", "-q", "--no-compile", "-c", PROJECT_ROOT / "requirements.txt", package)
    return directory / "venv/bin/figure-portal"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_serves_api_pages_and_assets(tmp_path, find_program, chromium, source):
    executable = install_package(source, tmp_path, find_program)
    with Node(tmp_path / "node", program=[executable]) as node:
        node.start("--workers", 1)
        admin_client = node.make_admin_client("admin", re.search(r"Password: (\S+)", node.read_log())[1])
        api_client = node.make_api_client(node.run_checked("create_service", "router"))
        assert api_client.post("figures", json={}).status_code == 422

        dashboard = admin_client.get("/admin/").text
        assert "field_required" in dashboard
        assert 'class="account"' in dashboard
        assets = re.findall(r'"(/static/[^"]+)"', dashboard)
        assert assets
        for asset in assets:
            assert httpx.get(node.url + asset).status_code == 200, asset

        with chromium.new_context(viewport={"width": 375, "height": 700}) as context:
            context.add_cookies([{"name": "sessionid", "value": admin_client.cookies["sessionid"], "url": node.url}])
            page, errors = context.new_page(), []
            page.on("pageerror", errors.append)
            page.goto(f"{node.url}/admin/portal/key/")
            page.get_by_role("button", name="Show or hide the navigation").press("Enter")
            page.locator(".account summary").click()
            page.get_by_role("button", name="Dark").click()
            expect(page.locator("html")).to_have_class("dark")
            assert errors == []
