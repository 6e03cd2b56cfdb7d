"""Single sign-on in Chromium, against a third-party OpenID Connect provider."""

import subprocess
import sys
import venv

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.processes import fetch_status_code, find_free_port, wait_until

CLAIMS_BY_SUBJECT = {
    "1": {"preferred_username": "platform-lead", "groups": ["platform"]},
    "2": {"preferred_username": "Auditor", "email": "auditor@example.com", "groups": ["finance-audit"]},
}


@pytest.fixture(scope="module")
def provider_executable(tmp_path_factory):
    """Install the mock provider in a separate virtual environment, because it requires an older Authlib."""
    venv_directory = tmp_path_factory.mktemp("provider")
    venv.create(venv_directory, symlinks=True)
    pip_command = [sys.executable, "-m", "pip", "--python", venv_directory / "bin/python"]
    subprocess.run(
        [*pip_command, "install", "-q", "--no-compile", "oidc-provider-mock==0.3.4", "authlib<1.7"], check=True
    )
    return venv_directory / "bin/oidc-provider-mock"


@pytest.fixture
def provider(provider_executable):
    port = find_free_port()
    with subprocess.Popen([provider_executable, "--port", str(port), "--require-nonce", "true"]) as process:
        try:
            process.url = f"http://127.0.0.1:{port}"
            wait_until(lambda: fetch_status_code(process.url))
            for subject, claims in CLAIMS_BY_SUBJECT.items():
                httpx.put(f"{process.url}/users/{subject}", json=claims).raise_for_status()
            yield process
        finally:
            process.terminate()


@pytest.fixture
def portal(node, provider):
    node.environment |= {
        "FIGURE_PORTAL_OIDC_ISSUER": provider.url,
        "FIGURE_PORTAL_OIDC_CLIENT_ID": "portal",
        "FIGURE_PORTAL_OIDC_CLIENT_SECRET": "the-client-secret",
        "FIGURE_PORTAL_OIDC_ROLES": "finance-audit=auditor,platform=maintainer,platform=admin",
    }
    return node


@pytest.fixture
def open_page(chromium, portal):
    """Return a function that opens a path in a new browser context. Script errors and CSP violations fail the test."""
    browser_errors, pages = [], []

    def open_page(path):
        page = chromium.new_page(base_url=portal.url, viewport={"width": 1366, "height": 768})
        pages.append(page)
        # Stub external requests: the provider's page loads its stylesheet from a CDN.
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.fulfill(body=""))
        page.on("pageerror", lambda error: browser_errors.append(str(error)))
        page.on("console", lambda message: "Content Security" in message.text and browser_errors.append(message.text))
        assert "form-action 'self'" in page.goto(path).headers["content-security-policy"]
        return page

    yield open_page
    for page in pages:
        page.context.close()
    assert browser_errors == []


def sign_in_with_sso(page, subject):
    page.get_by_role("link", name="Sign in with single sign-on").click()
    page.get_by_placeholder("sub").fill(subject)
    page.get_by_role("button", name="Authorize").click()


def test_migration_from_passwords_to_sso_and_provider_outage(portal, provider, open_page):
    # With passwords and SSO both enabled, the first SSO sign-in creates a person.
    password = portal.run_checked("create_user", "auditor", "--role", "auditor", "maintainer")
    old_session = portal.start("--workers", 1).make_admin_client("auditor", password)
    admin_page = open_page("/admin/portal/person/")
    expect(admin_page.get_by_label("Password")).to_be_visible()
    sign_in_with_sso(admin_page, "1")
    admin_page.wait_for_url("/admin/portal/person/")
    expect(admin_page.locator("tbody tr", has_text="platform-lead")).to_contain_text("admin, maintainer")

    # Disabling passwords ends the password sessions, and rejects the login form.
    portal.stop()
    portal.environment["FIGURE_PORTAL_PASSWORDS"] = "off"
    portal.start("--workers", 1)
    assert old_session.get("/admin/").status_code == 302
    form_data = {"username": "auditor", "password": password, "csrfmiddlewaretoken": old_session.cookies["csrftoken"]}
    assert "Password sign-in is disabled" in old_session.post("/admin/login/", data=form_data).text

    # An identity whose name matches an existing username must be linked by an admin.
    auditor_page = open_page("/")
    expect(auditor_page.get_by_label("Password")).to_have_count(0)
    sign_in_with_sso(auditor_page, "2")
    expect(auditor_page.get_by_text("Contact a portal admin, who can link")).to_be_visible()
    admin_page.get_by_role("link", name="Sign-ons").click()
    admin_page.get_by_role("link", name="Auditor", exact=True).click()
    admin_page.locator("select[name=person]").select_option(label="auditor")
    admin_page.get_by_role("button", name="Save").click()
    expect(admin_page.get_by_text("Auditor can now sign in as auditor.")).to_be_visible()

    # The linked person signs in, and exports the access review.
    auditor_page.get_by_role("link", name="Back to the portal").click()
    sign_in_with_sso(auditor_page, "2")
    auditor_page.get_by_role("link", name="Access review").click()
    with auditor_page.expect_download() as download:
        auditor_page.get_by_role("link", name="Export CSV").click()
    assert '"auditor","auditor",True,"single sign-on"' in download.value.path().read_text()
    auditor_page.get_by_role("link", name="Keys", exact=True).click()
    expect(auditor_page.locator("tbody tr")).to_contain_text("first-service")

    # During a provider outage, the operator's sign-in link still works.
    provider.terminate()
    provider.wait()
    outage_page = open_page("/")
    outage_page.get_by_role("link", name="Sign in with single sign-on").click()
    expect(outage_page.get_by_text("The identity provider can't be reached.")).to_be_visible()
    link = portal.run_checked("sign_in_link", "platform-lead")
    outage_page.goto(link)
    outage_page.get_by_role("button", name="Sign in as platform-lead").click()
    outage_page.get_by_role("link", name="Audit trail").click()
    expect(outage_page.locator("tbody tr").first).to_contain_text("link from the operator")
    assert "the-client-secret" not in portal.read_log()
    assert link.partition("=")[2] not in portal.read_log()
