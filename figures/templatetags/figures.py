"""Template filters and tags for the figure pages."""

import json
import re
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from typing import Any

from django import template
from django.http import QueryDict
from django.urls import reverse
from django.utils.html import escape, format_html, format_html_join
from django.utils.safestring import mark_safe

from figures.examples import ESTIMATED_FIGURE_EXAMPLE
from figures.validation.decisions import Decision

TERM_DEFINITIONS = {
    "standing": "Standing says whether a submission is current, superseded by a later attempt, or retracted.",
    "exposed": "Exposed means that the current registries would no longer accept an amount that was accepted.",
    "descriptor": "A descriptor names a kind of recommendation and the guards that its figures must report.",
}
# Messages put a sender's text in curly quotes. The first alternative consumes it, to the end if it was truncated.
_QUOTE_OR_CODE_PATTERN = re.compile(r"“[^”]*”?|`(?P<code>[^`“”]+)`")

register = template.Library()


@register.filter
def render_backticks(message: str) -> str:
    """Escape `message`, and wrap each span between backticks in `<code>`, except within curly quotes."""
    html = _QUOTE_OR_CODE_PATTERN.sub(
        lambda match: f"<code>{match['code']}</code>" if match["code"] else match[0], escape(message)
    )
    return mark_safe(html)


@register.simple_tag(takes_context=True)
def define_terms(context: template.Context, *texts: str) -> str:
    """Render the definition of each term of `TERM_DEFINITIONS` that occurs in `texts`, at most once per page."""
    # The bottom of the render context is shared with included templates.
    page_state: Any = context.render_context.dicts[0]
    defined_terms = page_state.setdefault("defined_terms", set())
    text = " ".join(texts).lower()
    terms = [term for term in TERM_DEFINITIONS if term in text and term not in defined_terms]
    defined_terms.update(terms)
    return format_html_join("", '<p class="definition">{}</p>', ([TERM_DEFINITIONS[term]] for term in terms))


@register.filter
def format_usd(amount: Decimal) -> str:
    """Format `amount` as dollars without rounding, with at least two decimal places."""
    integer_part, _, fraction = f"{amount.copy_abs():,f}".partition(".")
    sign = "\N{MINUS SIGN}" if amount < 0 else ""
    return format_html('<data value="{}">{}${}.{}</data>', amount, sign, integer_part, fraction.ljust(2, "0"))


@register.filter
def format_age(day: date, today: date) -> str:
    days = (today - day).days
    return "today" if days < 1 else "1 day" if days == 1 else f"{days:,} days"


@register.filter
def is_http_url(link: str) -> bool:
    return link.lower().startswith(("http://", "https://"))


@register.simple_tag
def submission_list_url(filters: QueryDict | None = None, **overrides: Any) -> str:
    """Return the URL of the submission list for `filters` and `overrides`. Empty values are omitted."""
    query = (filters.dict() if filters else {}) | {
        name: str(value) for name, value in overrides.items() if value is not None
    }
    return reverse("submissions", query={name: value for name, value in query.items() if value})


@register.simple_tag
def claim_url(decision: Decision) -> str:
    return reverse("claim", query={"service": decision.service or "", "reference": decision.reference or ""})


@register.filter
def render_sparkline(heights: Iterable[float]) -> str:
    """Render a bar for each percentage in `heights`. A template loop is too slow for a page's thousands of bars."""
    bars = mark_safe("".join([f'<i style="height:{height:.0f}%"></i>' for height in heights]))
    return format_html('<span class="sparkline" role="img" aria-label="Trend over the period">{}</span>', bars)


@register.simple_tag
def example_figure_json() -> str:
    return json.dumps(ESTIMATED_FIGURE_EXAMPLE)
