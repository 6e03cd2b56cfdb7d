"""Failed htmx requests, expired sessions, double clicks and long text, in a browser."""

import pytest
from playwright.sync_api import expect

REQUEST_ERROR_PREFIXES = ("Failed to load resource", "Response Status Error", "htmx:")
FIND_CLIPPED_CELLS_SCRIPT = """cells => cells.filter(cell => cell.offsetParent && (
    cell.getBoundingClientRect().right > innerWidth
    || cell.scrollWidth > cell.clientWidth + 1 || cell.scrollHeight > cell.clientHeight + 1
)).map(cell => cell.innerText)"""


def abort_request(route):
    route.abort()


def send_bad_gateway(route):
    route.fulfill(status=502, body="<h1>Bad Gateway</h1>")


def test_failed_dry_run_clears_decision_and_offers_retry(sign_in):
    page = sign_in("auditor", expected=REQUEST_ERROR_PREFIXES)
    page.goto("/admin/try/")
    decision = page.locator("#decision")
    for route_handler, expected_message in [(abort_request, "did not respond"), (send_bad_gateway, "status was 502")]:
        page.get_by_role("link", name="Proven").click()
        page.get_by_role("button", name="Validate").click()
        expect(decision).to_contain_text("accepted")
        page.route("**/try/", route_handler, times=1)
        page.get_by_label("Paste a figure").fill("{")
        page.get_by_role("button", name="Validate").click()
        expect(decision.get_by_role("alert")).to_contain_text(expected_message)
        expect(decision).not_to_contain_text("accepted")
        decision.get_by_role("button", name="Try again").click()
        expect(decision).to_contain_text("rejected")


def test_impact_panel_reports_error_and_timeout_and_offers_retry(sign_in):
    page = sign_in("admin", expected=REQUEST_ERROR_PREFIXES)
    page.goto("/admin/changes/")
    page.route("**/impact/*", send_bad_gateway, times=1)
    page.locator("tbody a").first.click()
    expect(page.get_by_role("alert")).to_contain_text("502")

    pending_routes = []
    page.route("**/impact/*", lambda route: pending_routes.append(route), times=1)
    assert page.evaluate("htmx.config.defaultTimeout") == 60_000
    page.evaluate("htmx.config.defaultTimeout = 50")
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("alert")).to_contain_text("did not respond")

    for route in pending_routes:
        route.abort()
    page.evaluate("htmx.config.defaultTimeout = 0")
    with page.expect_response("**/impact/*") as response_info:
        page.get_by_role("button", name="Try again").click()
    assert response_info.value.ok
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_text("Working it out")).to_have_count(0)


def test_htmx_form_keeps_input_across_session_expiry_and_login(sign_in, submit_login_form):
    page = sign_in("auditor", expected=REQUEST_ERROR_PREFIXES)
    page.goto("/admin/try/")
    page.get_by_label("Paste a figure").fill("{")
    page.context.clear_cookies(name="sessionid")
    page.get_by_role("button", name="Validate").click()
    expect(page.get_by_role("alert")).to_contain_text("Your session has expired")
    expect(page.locator("input[type=password]")).to_have_count(0)
    with page.context.expect_page() as tab_info:
        page.get_by_role("link", name="Sign in, in a new tab").click()
    submit_login_form(tab_info.value, "auditor")
    tab_info.value.wait_for_url(page.url)
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("#decision")).to_contain_text("rejected")


def test_login_in_two_tabs_returns_each_to_its_page(sign_in, submit_login_form):
    page = sign_in("admin")
    page.goto("/admin/portal/service/add/")
    page.get_by_label("Name").fill("late")
    page.context.clear_cookies(name="sessionid")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("the form was not processed")).to_be_visible()
    tab = page.context.new_page()
    tab.goto("/admin/audit/")
    submit_login_form(page, "admin")
    page.wait_for_url("/admin/portal/service/add/")
    expect(page.get_by_text("the form was not processed")).to_be_visible()
    submit_login_form(tab, "admin")
    expect(tab.get_by_text("Audit events")).to_be_visible(timeout=15_000)


def test_first_form_error_is_scrolled_into_view(sign_in):
    page = sign_in("maintainer", viewport={"width": 375, "height": 500})
    page.goto("/admin/registry/method/evidence-scoped-v1/change/")
    page.get_by_label("same_segment").check()
    page.get_by_role("button", name="Save for review").click()
    expect(page.locator(".errorlist").first).to_be_in_viewport()
    assert page.locator(".errorlist").first.evaluate("error => error.offsetTop") > 500


def test_double_click_and_reload_issue_one_key(sign_in, demo_node):
    page = sign_in("admin")
    page.goto("/admin/portal/service/add/")
    page.get_by_label("Name").fill("clicked-twice")
    page.get_by_role("button", name="Save").dblclick()
    key = page.locator("#secret").inner_text()
    page.reload()
    page.get_by_role("button", name="I have copied it").click()
    page.wait_for_url("/admin/portal/service/")
    expect(page.locator("tr", has_text="clicked-twice")).to_contain_text("1 not revoked")

    page.goto("/admin/portal/key/")
    page.locator("#searchbar").fill(key)
    page.keyboard.press("Enter")
    expect(page.locator("#result_list tbody tr")).to_have_count(1)
    assert key not in page.url


@pytest.mark.parametrize("width", [1280, 375])
def test_long_names_cause_no_clipped_table_cells(sign_in, demo_node, width):
    page = sign_in("admin", viewport={"width": width, "height": 800})

    def create_account(model, name):
        """Add a person or service, and return the password or key that it is issued."""
        page.goto(f"/admin/portal/{model}/add/")
        page.get_by_label("Name").fill(name)
        if model == "person":
            page.get_by_label("Auditor").check()
        page.get_by_role("button", name="Save").click()
        return page.locator("#secret").inner_text()

    create_account("person", f"{width}".ljust(150, "w"))
    key = create_account("service", f"{width}".ljust(80, "w"))
    demo_node.make_api_client(key).post("figures", json={})
    paths = [
        "audit/",
        "changes/",
        "revisions/",
        "rejections/",
        "submissions/",
        "registry/baseline/",
        "registry/method/",
    ]
    paths += [f"portal/{model}/" for model in ("person", "service", "key")]
    if width > 640:  # On mobile, these tables of numbers scroll horizontally.
        paths += ["", "seals/", "report/"]
    for path in paths:
        page.goto(f"/admin/{path}")
        assert page.locator("tbody :is(th, td)").evaluate_all(FIND_CLIPPED_CELLS_SCRIPT) == [], path
