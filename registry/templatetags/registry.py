from uuid import UUID

from django import template

from registry import impact
from registry.diffs import format_field_value
from registry.links import get_entry_url
from registry.snapshot import get_singular_name

register = template.Library()


@register.simple_tag
def submissions_url(**filters: object) -> str:
    return impact.traffic_provider.get_submission_list_url(**filters)


@register.simple_tag
def submission_url(submission_id: UUID) -> str:
    return impact.traffic_provider.get_submission_url(submission_id)


register.simple_tag(get_entry_url, name="entry_url")
register.filter("singular", get_singular_name)
register.filter(format_field_value)
