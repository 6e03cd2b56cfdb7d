"""Parses a page's forms, and submits them as a browser would."""

import re
from dataclasses import dataclass, field
from html.parser import HTMLParser
from urllib.parse import urljoin


@dataclass
class HTMLForm:
    """A POST form, with the initial values of its controls."""

    page_url: str
    action: str
    id: str | None
    values: dict = field(default_factory=dict)  # A list of values for each control name.
    controls: list = field(default_factory=list)  # The attributes of each control, including its `tag`.
    buttons: list = field(default_factory=list)

    @property
    def visible_values(self):
        hidden = {control["name"] for control in self.controls if control.get("type") == "hidden"}
        return {name: values for name, values in self.values.items() if name not in hidden}

    def send(self, client, button=None, follow=False, **overrides):
        """Submit the form with `overrides` in place of its values. `button` is the item of `buttons` to click."""
        button = button or {}
        button_values = {button["name"]: button.get("value", "")} if "name" in button else {}
        url = urljoin(self.page_url, button.get("formaction", self.action))
        referer = {"referer": f"http://testserver{self.page_url}"}
        return client.post(url, self.values | button_values | overrides, follow=follow, headers=referer)


class HTMLDocument(HTMLParser):
    """Parses `html`, the page at `url`, into its `links` and its POST `forms`."""

    def __init__(self, url, html):
        super().__init__()
        self.url, self.links, self.forms = url, [], []
        self.form = self.control = None
        self.external_controls = []  # Controls with a `form` attribute, whose form may come later in the page.
        self.feed(html)
        for form in self.forms:
            for control in self.external_controls:
                if control["form"] == form.id:
                    self._add_control(form, control)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes, tag=tag)
        if tag == "a" and attributes.get("href"):
            self.links.append(urljoin(self.url, attributes["href"]))
        elif tag == "form" and attributes.get("method") == "post":
            self.form = HTMLForm(self.url, attributes.get("action") or self.url, attributes.get("id"))
            self.forms.append(self.form)
        elif tag == "option" and self.control:
            self.control["options"].append(attributes.get("value", ""))
            if "selected" in attributes:
                self.form.values[self.control["name"]].append(attributes.get("value", ""))
        elif tag in ("input", "select", "textarea", "button") and "disabled" not in attributes:
            if "form" in attributes:
                self.external_controls.append(attributes)
            elif self.form:
                self._add_control(self.form, attributes)

    def _add_control(self, form, control):
        if control.get("type", "submit" if control["tag"] == "button" else "") == "submit":
            form.buttons.append(control)
        elif "name" in control:
            form.controls.append(control)
            values = form.values.setdefault(control["name"], [])
            if control["tag"] != "input":
                self.control, control["options"] = control, []
                values += [""] * (control["tag"] == "textarea")
            elif control.get("type") not in ("checkbox", "radio"):
                values.append(control.get("value") or "")
            elif "checked" in control:
                values.append(control.get("value", "on"))

    def handle_data(self, text):
        if self.form and self.control and self.control["tag"] == "textarea":
            self.form.values[self.control["name"]][0] += text.removeprefix("\n")

    def handle_endtag(self, tag):
        if tag in ("select", "textarea"):
            self.control = None
        elif tag == "form":
            self.form = None


def parse_forms(response):
    assert response.status_code == 200
    return HTMLDocument(response.wsgi_request.get_full_path(), response.text).forms


def parse_last_form(response):
    """Return the page's last form. The first is the sidebar's logout form."""
    return parse_forms(response)[-1]


def extract_secret(response):
    """Return the password or key that the page displays, and check that the page can't be cached."""
    assert "no-store" in response["Cache-Control"]
    return re.search(r'id="secret">(.*?)<', response.text)[1]
