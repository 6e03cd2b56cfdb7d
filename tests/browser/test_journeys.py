"""End-to-end workflows in a browser, on the demo's data."""

import pytest
from playwright.sync_api import expect

from tests.support.processes import wait_until

PHONE_VIEWPORT = {"width": 375, "height": 700}


def test_auditor_navigates_from_cause_to_submission_and_payload(sign_in):
    page = sign_in("auditor")
    page.get_by_role("link", name="cancel Rejections").click()
    page.get_by_role("link", name="label_dropped").first.click()
    with page.expect_download() as export:
        page.get_by_role("link", name="Export CSV").click()
    assert "label_dropped" in export.value.path().read_text()
    page.locator("tbody a").first.click()

    expect(page.locator(".has-error")).to_contain_text("must include every mandatory label")
    expect(page.locator(".line", has_text="usd:").first).to_contain_text("withheld")
    expect(page.get_by_text("This JSON Patch clears every error")).to_be_visible()
    with page.expect_download() as payload:
        page.get_by_role("button", name="Download the bytes as sent").click()
    assert '"usd"' in payload.value.path().read_text()

    page.get_by_role("link", name="Audit trail").click()
    expect(page.locator("tbody tr").first).to_contain_text("Downloaded a payload")
    expect(page.get_by_role("link", name="People")).to_have_count(0)


def test_registry_edit_is_reviewed_and_published(sign_in):
    author = sign_in("maintainer")
    author.get_by_role("link", name="Methods").click()
    author.get_by_role("link", name="evidence-scoped-v1").click()
    author.get_by_label("same_segment").check()
    author.get_by_label("Reason").fill("Scoped evidence holds for one segment.")
    author.get_by_role("button", name="Save for review").click()
    expect(author.get_by_text("someone else must approve it")).to_be_visible()
    expect(author.get_by_role("button", name="Approve")).to_have_count(0)

    reviewer = sign_in("admin")
    reviewer.get_by_role("link", name="Changes 2").click()
    reviewer.locator("tbody a").first.click()
    expect(reviewer.locator("ins")).to_have_text("same_segment")
    expect(
        reviewer.get_by_text("from output-capper (owner: Quality team) would now be rejected: label_dropped")
    ).to_be_visible()
    reviewer.get_by_label("Comment").fill("The sender is ready.")
    reviewer.get_by_role("button", name="Approve").click()
    reviewer.get_by_role("button", name="Approve, though it rejects").click()
    expect(reviewer.get_by_text("Published as revision 5. It is in force")).to_be_visible()
    expect(reviewer.get_by_text("The sender is ready.")).to_be_visible()

    author.get_by_role("link", name="Exposed").click()
    expect(author.locator("tbody tr").first).to_contain_text("output-capper")


def test_dry_run_and_account_menu_work_by_keyboard(sign_in):
    page = sign_in("auditor")
    page.goto("/admin/try/?example=proven")
    page.get_by_label("Paste a figure").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".figure")).to_contain_text("$41.07")

    page.locator(".account summary").focus()
    for key in ("Enter", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("html")).to_have_class("dark")


def test_registry_filters_work_by_keyboard(sign_in):
    page = sign_in("auditor")
    page.goto("/admin/registry/method/")
    page.get_by_role("button", name="Filters").press("Enter")
    page.get_by_role("link", name="Safety").press("Enter")
    expect(page.locator("#result_list tbody tr")).to_have_count(4)


def test_new_service_page_shows_valid_api_key(sign_in, demo_node):
    page = sign_in("admin")
    page.goto("/admin/portal/service/add/")
    page.get_by_label("Name").fill("newcomer")
    page.get_by_role("button", name="Save", exact=True).click()
    assert demo_node.make_api_client(page.locator("#secret").inner_text()).get("registry").status_code == 200


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_every_page_fits_phone_viewport(sign_in, color_scheme):
    page = sign_in("admin", viewport=PHONE_VIEWPORT, color_scheme=color_scheme)
    page.get_by_role("button", name="Show or hide the navigation").click()
    expect(page.get_by_role("link", name="Seals")).to_be_visible()
    paths = [link.get_attribute("href") for link in page.locator("#nav-sidebar-apps a").all()]
    page.goto("/admin/submissions/?outcome=rejected")
    paths += [page.locator("tbody a").first.get_attribute("href"), "/admin/changes/4/", "/admin/registry/baseline/add/"]
    for path in paths:
        assert page.goto(path).status == 200
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"], path


def test_api_reference_renders(sign_in):
    page = sign_in("auditor")
    page.goto("/api/v1/docs")
    expect(page.get_by_text("Send a batch")).to_be_visible()


def test_demo_logs_notification_of_scheduled_change(demo_node):
    assert wait_until(lambda: "Notification: 'change.scheduled'" in demo_node.read_log())
