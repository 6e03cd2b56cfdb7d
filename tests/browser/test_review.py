"""Concurrent editing and review of registry changes, in a browser."""

import re

from playwright.sync_api import expect


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def save_for_review(page, reason):
    page.get_by_label("Reason").fill(reason)
    click_button(page, "Save for review")
    page.wait_for_url(re.compile(r"/changes/\d+/$"))


def test_concurrent_changes_to_one_method_are_merged_and_resolved(sign_in):
    first_page, second_page = sign_in("maintainer"), sign_in("admin")
    for page, label in ((first_page, "same_segment"), (second_page, "fixed_window")):
        page.goto("/admin/registry/method/evidence-scoped-v1/change/")
        page.get_by_label(label).check()
        page.get_by_label("Description").fill(f"It needs {label}.")
        save_for_review(page, f"Make {label} mandatory.")
    change_url = second_page.url

    second_page.goto(first_page.url)
    second_page.get_by_label("Comment").fill("Go ahead.")
    click_button(second_page, "Approve")
    expect(second_page.get_by_text("gives these senders no warning")).to_be_visible()
    second_page.get_by_role("link", name="sample 1").first.click()
    second_page.wait_for_url(re.compile("/submissions/"))
    second_page.go_back()
    expect(second_page.get_by_label("Comment")).to_have_value("Go ahead.")
    click_button(second_page, "Approve, though it rejects")
    expect(second_page.get_by_text("It is in force now")).to_be_visible()

    second_page.goto("/admin/changes/")
    expect(second_page.locator("tr", has_text="Make fixed_window mandatory.")).to_contain_text("stale")
    second_page.goto(change_url)
    second_page.get_by_label("As this change has it").check()
    click_button(second_page, "Apply it to the current revision")
    expect(second_page.get_by_text("The change was edited")).to_be_visible()
    expect(second_page.locator("del")).to_have_text("same_segment")  # removed from the description, not from the labels
    expect(second_page.locator("dd").last).to_contain_text(re.compile(r"same_segment\s+fixed_window"))


def test_stale_tab_shows_conflict_and_saves_on_resubmit(sign_in):
    page = sign_in("maintainer")
    page.goto("/admin/registry/guard/add/")
    page.get_by_label("Id", exact=True).fill("two-tabs")
    save_for_review(page, "A new guard.")
    page.get_by_role("link", name="Edit", exact=True).click()
    stale_page = page.context.new_page()
    stale_page.goto(page.url)

    page.get_by_label("Description").fill("From the first tab.")
    page.get_by_label("State").select_option("deprecated")
    save_for_review(page, "It is on its way out.")
    stale_page.get_by_label("Description").fill("From the second tab.")
    click_button(stale_page, "Save for review")
    expect(stale_page.locator(".errorlist")).to_contain_text("From the first tab.")
    expect(stale_page.get_by_label("Description")).to_have_value("From the second tab.")
    click_button(stale_page, "Save for review")
    expect(stale_page.locator(".diff")).to_contain_text(re.compile(r"deprecated.*From the second tab\.", re.DOTALL))
    expect(stale_page.locator("h2.multiline")).to_have_text("A new guard. It is on its way out.")


def test_breaking_change_is_declined_revised_and_scheduled(sign_in):
    author_page, reviewer_page = sign_in("maintainer"), sign_in("admin")
    author_page.goto("/admin/registry/baseline/measured-current/change/")
    author_page.get_by_label("State").select_option("retired")
    save_for_review(author_page, "Nobody needs it.")

    reviewer_page.goto(author_page.url)
    reviewer_page.get_by_label("Comment").fill("They do. Give them a week.")
    click_button(reviewer_page, "Decline")
    expect(reviewer_page.locator(".event").last).to_contain_text("admin declined")

    author_page.reload()
    click_button(author_page, "Revise it as a new change")
    click_button(author_page, "Schedule it for then")
    expect(author_page.get_by_text("to take effect at")).to_be_visible()

    reviewer_page.goto(author_page.url)
    click_button(reviewer_page, "Approve")
    click_button(reviewer_page, "Approve, though it rejects")
    expect(reviewer_page.get_by_text("Until then, senders are warned")).to_be_visible()
    expect(reviewer_page.get_by_text("As it was when admin approved it")).to_be_visible()
    expect(reviewer_page.locator(".card", has_text="Impact now")).to_contain_text("Last received")
