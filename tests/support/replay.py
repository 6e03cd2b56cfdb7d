"""A brute-force reference implementation of standing, to compare with the portal's incremental index."""

from urllib.parse import urlencode


def replay_standings(decisions, retracted_ids):
    """Return the expected standing of each of `decisions`, by submission id."""

    def get_standing(decision):
        if decision["id"] in retracted_ids:
            return "retracted"
        return "superseded" if any(_is_superseded_by(decision, other) for other in decisions) else "current"

    return {decision["id"]: get_standing(decision) for decision in decisions}


def _is_superseded_by(decision, other):
    if not decision["reference"]:
        return False
    is_same_claim = (other["service"], other["reference"]) == (decision["service"], decision["reference"])
    can_supersede = other["outcome"] != "rejected" or decision["outcome"] == "rejected"
    return is_same_claim and other["id"] > decision["id"] and can_supersede


def fetch_all_submissions(client, **query):
    """Return the results of every page of `/submissions` with the filters in `query`."""
    url, results = f"submissions?{urlencode(query)}", []
    while url:
        page = client.get(url).body
        results += page["results"]
        url = page["next"]
    return results
