"""Store submissions through the intake pipeline, with timestamps spread over the last 30 days.

Usage: python -m tests.benchmarks.fill SUBMISSION_COUNT API_KEY...

If the environment variable REFERENCES is set, only the first key is used, with that many distinct references.
"""

import os
import sys
from datetime import timedelta
from random import Random

import django

lazy from figures.intake.pipeline import BATCH_ROUTE, IntakePipeline
lazy from portal import clock
lazy from portal.http.messages import RawRequest
lazy from tests.benchmarks.traffic import REFERENCE_PLACEHOLDER, generate_bodies, reuse_references

BATCH_SIZE = 500

django.setup()

batch_count, keys = int(sys.argv[1]) // BATCH_SIZE, sys.argv[2:]
pipeline = IntakePipeline(BATCH_ROUTE)
random, bodies, now = Random(), generate_bodies(100, BATCH_SIZE), clock.now()
if claim_count := int(os.environ.get("REFERENCES", 0)):
    bodies = reuse_references(bodies, claim_count)
    keys = keys[:1]
for index in range(batch_count):
    body = random.choice(bodies).replace(REFERENCE_PLACEHOLDER, f"{random.getrandbits(32):x}")
    request = RawRequest("fill", {"authorization": f"Bearer {random.choice(keys)}"}, body.encode())
    with clock.freeze_time(now - timedelta(days=29) * (1 - index / batch_count)):
        [response] = pipeline.process_requests([request])
    assert response.status == 200, response.body[:200]
