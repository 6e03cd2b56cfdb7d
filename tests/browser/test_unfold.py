"""The parts of a page that Unfold renders: sidebar, account menu, changelists and forms."""

from collections.abc import Callable

import pytest
from playwright.sync_api import Page, expect

type SignIn = Callable[..., Page]


@pytest.mark.parametrize(
    ("system_scheme", "button_names", "expected_class"),
    [("light", ["Dark"], "dark"), ("dark", ["Light"], "light"), ("dark", ["Light", "System"], "dark")],
)
def test_theme_persists_across_page_loads(
    sign_in: SignIn, system_scheme: str, button_names: list[str], expected_class: str
) -> None:
    page = sign_in("auditor", color_scheme=system_scheme)
    for button_name in button_names:
        page.locator(".account summary").press("Enter")
        page.get_by_role("button", name=button_name).press("Enter")
        page.reload()
    expect(page.locator("html")).to_have_class(expected_class)

    page.get_by_role("link", name="Methods").click()
    expect(page.locator("#result_list")).to_be_visible()
    expect(page.locator("html")).to_have_class(expected_class)


@pytest.mark.parametrize("key", ["Enter", "Space"])
def test_sidebar_toggles_by_keyboard(sign_in: SignIn, key: str) -> None:
    page = sign_in("auditor")
    toggle = page.get_by_role("button", name="Show or hide the navigation")
    toggle.press(key)
    expect(page.locator("#nav-sidebar")).to_be_hidden()
    toggle.press(key)
    expect(page.locator("#nav-sidebar")).to_be_visible()


def test_sidebar_shows_badges_only_for_nonzero_counts(sign_in: SignIn) -> None:
    page = sign_in("admin")
    page.goto("/admin/changes/4/")
    badge = page.locator("#nav-sidebar").get_by_role("link", name="Changes").locator(".sidebar-badge")
    expect(badge).to_have_text("1")
    page.get_by_role("button", name="Withdraw").click()
    expect(page.locator(".badge", has_text="withdrawn").first).to_be_visible()
    expect(badge).to_have_count(0)


def test_changelist_cells_have_column_labels_on_mobile(sign_in: SignIn) -> None:
    page = sign_in("admin", viewport={"width": 375, "height": 700})
    page.goto("/admin/portal/service/")
    expect(page.locator("#result_list .field-name").first).to_have_attribute("data-label", "Name")


def test_sidebar_state_persists_at_a_width_of_1280_pixels(sign_in: SignIn) -> None:
    page = sign_in("auditor", viewport={"width": 1280, "height": 720})
    toggle = page.get_by_role("button", name="Show or hide the navigation")
    expect(toggle).to_have_text("left_panel_close")
    page.get_by_role("link", name="Methods").click()
    toggle.click()
    page.reload()
    expect(toggle).to_have_text("left_panel_open")
    expect(page.locator("#nav-sidebar")).to_be_hidden()


def test_typing_in_a_select_triggers_no_shortcut(sign_in: SignIn) -> None:
    page = sign_in("admin")
    page.goto("/admin/portal/key/add/")
    with page.expect_request("**/admin/portal/key/add/") as first_request:
        page.locator("#id_service").press("c")
        expect(page.locator("#id_service option:checked")).to_have_text("cache-advisor")
        page.get_by_role("button", name="Save", exact=True).click()
    assert first_request.value.method == "POST"
    expect(page.locator("#secret")).to_be_visible()


def test_subscription_form_fits_mobile_viewport(sign_in: SignIn) -> None:
    page = sign_in("admin", viewport={"width": 375, "height": 700})
    page.goto("/admin/portal/subscription/add/")
    expect(page.get_by_label("URL")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
