"""The `registry` command, run against a real server."""

import json


def test_diff_and_propose_before_and_after_publication(node):
    author_key, reviewer_key = (
        node.run_checked("create_user", name, "--role", "maintainer", "--token") for name in "ab"
    )
    node.start("--workers", 1)

    def run_registry(*arguments, **entry):
        document = {"revision": 1, "guards": [{"id": "retry-inflation", **entry}]}
        return node.run("registry", *arguments, "-", input=json.dumps(document), FIGURE_PORTAL_KEY=author_key)

    expected_diff = 'changed guards/retry-inflation: state\n  state: "active" -> "retired"\n'
    result = run_registry("diff", state="retired")
    assert result.returncode == 1
    assert result.stdout == expected_diff
    assert result.stderr == ""

    result = run_registry("propose", "--reason", "Unused.", "--effective-at", "2020-01-01", state="retired")
    assert result.returncode == 0
    assert result.stdout.startswith(expected_diff)
    change = node.make_api_client(reviewer_key).post("changes/1/approve", json={"version": 1}).json()
    assert change["state"] == "published"
    assert change["effective_at"] == "2020-01-01T00:00:00Z"

    result = run_registry("diff", state="retired")
    assert result.returncode == 0
    assert result.stdout == ""
    assert run_registry("propose", "--reason", "Again.", state="retired").returncode == 0

    result = run_registry("diff", state="deprecated")
    assert result.returncode == 2
    assert "/guards/0/state" in result.stderr
