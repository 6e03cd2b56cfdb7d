"""Values that a release signed or encrypted must stay readable, wherever the code moves."""

import pytest

from portal.accounts import views
from portal.accounts.sso import services
from portal.admin import idempotency


@pytest.mark.parametrize(
    ("module", "released_salt"),
    [(services, "portal.access.sso.links"), (views, "portal.access.handover"), (idempotency, "portal.admin.once")],
    ids=["sign-in links", "pending secrets", "submitted forms"],
)
def test_salt_is_that_of_format_2(module, released_salt):
    assert released_salt == module.SIGNING_SALT
