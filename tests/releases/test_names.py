"""The recorded release has usernames that differ only by case, which new accounts may not have."""

import re

from tests.support.forms import HTMLDocument


def test_existing_usernames_that_differ_only_by_case_remain_usable(upgraded_node, recorded_release):
    admin_password = upgraded_node.run_checked("create_user", "new-admin", "--role", "admin")
    admin_client = upgraded_node.make_admin_client("new-admin", admin_password)
    for username in ("auditor", "Auditor"):
        client = upgraded_node.make_admin_client(username, recorded_release["passwords"][username])
        assert f"<strong>{username}</strong>" in client.get("/admin/").text

        change_url = re.search(rf'href="([^"]+)"[^>]*>{username}<', admin_client.get("/admin/portal/person/").text)[1]
        form = HTMLDocument(change_url, admin_client.get(change_url).text).forms[-1]
        response = admin_client.post(change_url, data=form.values | {"roles": ["auditor", "maintainer"]})
        assert response.status_code == 302

    assert "exists already" in upgraded_node.run("create_user", "AUDITOR", "--role", "auditor").stderr
