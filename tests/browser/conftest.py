"""Fixtures that drive the demo portal in Chromium."""

import re

import pytest
from playwright.sync_api import sync_playwright

from tests.support.processes import Node

LAPTOP_VIEWPORT = {"width": 1366, "height": 768}


@pytest.fixture(scope="module")
def demo_node(tmp_path_factory):
    """Run `demo`, and check that it ignores DATABASE_URL and never creates the configured data directory."""
    unreachable_url = "postgresql://nobody@127.0.0.1:1/real"
    with Node(tmp_path_factory.mktemp("demo"), DATABASE_URL=unreachable_url) as node:
        yield node.start(command="demo")
    assert not node.data_directory.exists()


@pytest.fixture(scope="module")
def chromium(find_program):
    # Module scope, because Django refuses database access while Playwright's event loop is running.
    with sync_playwright() as playwright:
        path = find_program("chromium", "chromium-browser", "google-chrome")
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def submit_login_form(demo_node):
    """Return a function that submits the open sign-in page as `role`, with the password that `demo` printed."""

    def submit_form(page, role):
        page.get_by_label("Name").fill(role)
        page.keyboard.press("Tab")
        page.keyboard.type(re.search(rf"  {role} +(\w+)", demo_node.read_log())[1])
        page.keyboard.press("Enter")

    return submit_form


@pytest.fixture
def sign_in(demo_node, chromium, submit_login_form):
    """Yield a function that returns a page signed in as `role`, in a new browser context created with `options`.

    The test fails on an uncaught exception, a request to another origin, or a console error that does not start with
    one of the `expected` prefixes.
    """
    errors, contexts = [], []

    def record_external_request(request):
        if not request.url.startswith((demo_node.url, "data:")):
            errors.append(request.url)

    def open_page(role, expected=(), **options):
        def record_console_error(message):
            if message.type == "error" and not message.text.startswith(expected):
                errors.append(message.text)

        contexts.append(chromium.new_context(base_url=demo_node.url, **{"viewport": LAPTOP_VIEWPORT} | options))
        page = contexts[-1].new_page()
        page.set_default_timeout(15_000)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", record_console_error)
        page.on("request", record_external_request)
        page.goto("/")
        submit_login_form(page, role)
        page.wait_for_url(f"{demo_node.url}/admin/")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []
