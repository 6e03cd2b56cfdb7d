"""Auditing workflows in a browser, on the demo's data."""

import re

from playwright.sync_api import expect

A4_PRINTABLE_VIEWPORT = {"width": 718, "height": 1000}


def test_rejected_bar_links_to_rejections_of_its_day(sign_in):
    page = sign_in("auditor")
    assert page.locator(".ticks time").count() > 4
    bar = page.locator(".bars a.rejected").nth(17)
    day, count = re.match(r"(\S+): (\S+)", bar.get_attribute("title")).groups()
    bar.click()
    expect(page.get_by_role("heading", name=f"{count} rejections, by cause and service")).to_be_visible()
    expect(page.get_by_label("Received from (UTC)")).to_have_value(day)
    expect(page.locator("tbody tr").first).to_contain_text("router")


def test_unapplied_filter_is_kept_by_export_and_period_links(sign_in):
    page = sign_in("auditor")
    page.goto("/admin/rejections/")
    page.get_by_label("Service").select_option("forecaster")
    with page.expect_download() as download:
        page.get_by_role("link", name="Rejections as CSV").click()
    rows = download.value.path().read_text().splitlines()[1:]
    assert {row.split(",")[2] + row.split(",")[4] for row in rows} == {'"forecaster""rejected"'}
    assert download.value.suggested_filename.startswith("rejected-submissions-forecaster-")
    page.get_by_role("link", name="12 months").click()
    expect(page.get_by_role("heading", name=f"{len(rows)} rejections")).to_be_visible()
    expect(page.get_by_label("Service")).to_have_value("forecaster")


def test_superseded_amount_links_to_current_attempt(sign_in):
    page = sign_in("auditor")
    page.get_by_role("link", name="All submissions").click()
    page.get_by_label("Id or reference").fill(" rec-17 ")
    page.keyboard.press("Enter")
    expect(page.locator("s")).to_have_text("$41,070.00")
    page.get_by_role("link", name="superseded by this").click()
    expect(page.locator(".headline")).to_contain_text("$41.07")
    page.get_by_role("link", name="All attempts at this claim").click()
    expect(page.get_by_text("A dollar stands")).to_be_visible()


def test_maintainer_retracts_group_of_unresolved_rejections(sign_in):
    page = sign_in("maintainer")
    page.locator(".tile", has_text="Unresolved").click()
    initial_count = int(page.locator("h2 a").inner_text().split()[0])
    page.locator("td.num a").first.click()
    page.get_by_role("link", name="Retract…").click()
    count = int(re.search(r"\d+", page.get_by_role("heading", name=re.compile(r"Retract \d")).inner_text())[0])
    page.get_by_label("Reason").fill("That release is gone.")
    page.get_by_role("button", name=f"Retract {count}").dblclick()
    expect(page.locator("tbody tr").first).to_contain_text("by maintainer: That release is gone.")
    page.goto("/admin/unresolved/")
    expect(page.locator("h2 a")).to_have_text(f"{initial_count - count} unresolved rejections")


def test_printed_report_fits_a4_width(sign_in):
    page = sign_in("auditor", viewport=A4_PRINTABLE_VIEWPORT)
    page.goto("/admin/report/")
    page.emulate_media(media="print")
    expect(page.get_by_role("columnheader", name="Entries")).to_be_visible()
    right_edges = page.locator("main :is(td, th, pre)").evaluate_all(
        "elements => elements.map(element => element.getBoundingClientRect().right)"
    )
    assert max(right_edges) <= A4_PRINTABLE_VIEWPORT["width"]
