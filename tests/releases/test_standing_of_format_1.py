from tests.support.replay import replay_standings


def test_recorded_submissions_can_be_superseded_and_retracted(upgraded_node, recorded_release):
    auditor, router = (upgraded_node.make_api_client(recorded_release["keys"][name]) for name in ("auditor", "router"))

    def assert_standings_match_replay(retracted_ids):
        submissions = auditor.get("submissions").json()["results"]
        assert {submission["id"]: submission["standing"] for submission in submissions} == replay_standings(
            submissions, retracted_ids
        )
        return submissions

    assert {submission["standing"] for submission in assert_standings_match_replay(set())} == {"current", "superseded"}
    [exposed] = router.get("submissions?exposed=true&standing=current").json()["results"]
    assert router.post("retractions", json={"ids": [exposed["id"]], "reason": "No."}).json() == {"retracted": 1}
    router.post("figures", json=exposed["figure"] | {"verdict": "ESTIMATED", "reference": "never mended"})
    assert router.get("submissions?outcome=rejected&standing=current&reference=never mended").json()["results"] == []
    assert_standings_match_replay({exposed["id"]})
    upgraded_node.wait_until_sealed()
    assert "whole" in upgraded_node.run_checked("verify")
