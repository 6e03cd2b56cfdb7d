from portal.utils import exactjson


def test_feed_contains_recorded_decisions_in_order(upgraded_node, recorded_release):
    upgraded_node.wait_until_sealed()
    auditor = upgraded_node.make_api_client(recorded_release["keys"]["auditor"])
    entries = exactjson.decode(auditor.get("feed").content)["results"]
    assert [entry["index"] for entry in entries] == list(range(len(entries)))
    submissions = exactjson.decode(recorded_release["reads"]["submissions"].encode())["results"]
    expected = [
        {name: value for name, value in submission.items() if name != "exposed"} for submission in reversed(submissions)
    ]
    assert [entry["data"] for entry in entries if entry["type"] == "decision"] == expected
