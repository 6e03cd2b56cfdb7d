"""All timeouts, in seconds. The manual's table of limits lists those that affect users."""

import time

# HTTP connections
KEEP_ALIVE = 75  # for a connection's next request to deliver its headers
BODY_READ = 10  # between two chunks of a request body
GRACEFUL_SHUTDOWN = 20  # for requests in flight, after a stop signal
WORKER_HEALTH_CHECK = 30  # With uvicorn's default of 5, a loaded machine would kill healthy workers.

# Requests. Together these give every caller a response within 15 seconds of a database failure.
QUEUE = 10  # for a free thread
STALLED_QUEUE = 2  # for a free thread, while the database is stalled
STALLED_REQUEST = 13  # for a whole request, while the database is stalled
INTAKE_STATEMENT = 10  # for one of intake's SQL statements
READINESS = 10  # for a whole `/readyz` request
READINESS_STATEMENT = 4  # for one of its SQL statements
INDEXING = 8  # for a read to process the index queue, before it returns `catching_up`
CHECKPOINT = 3  # for a request to backfill the Merkle tree, before it returns `catching_up`

# The database
DATABASE_CONNECT = 3  # for each host
DATABASE_TCP = 10  # for a host that has stopped acknowledging packets
STATEMENT_SILENCE = 4  # before a second connection checks whether a statement is still running
STALL_CHECK = 3  # for that check
CLUSTER_START = 300  # for the private cluster, whose crash recovery can take minutes
CLUSTER_SOCKET = 10  # for the socket of a private cluster that another process runs

# Single sign-on
OIDC = 8  # for all the requests to the provider in one step of a sign-in
OIDC_QUEUE = 0.5  # for one of the threads that may call the provider
SSO_FLOW = 15 * 60  # from the redirect to the provider until the callback

# Notifications
DELIVERY = 15  # for one attempt
WEBHOOK_CONNECT = 5  # for each of a host's addresses

# Commands that call the API
CLIENT_REQUEST = 60  # for one attempt
CLIENT_INITIAL_RETRY = 10  # for retries if the portal has never responded, when the URL is probably wrong
CLIENT_RETRY = 90  # for retries once it has, when it is probably restarting
CLIENT_SHUTDOWN = 5  # for the batches in flight when `submit` is stopped


class Deadline:
    """A timeout that starts now, on the monotonic clock."""

    def __init__(self, seconds: float) -> None:
        self._expires_at = time.monotonic() + seconds

    @property
    def remaining_seconds(self) -> float:
        return max(self._expires_at - time.monotonic(), 0)

    @property
    def is_expired(self) -> bool:
        return time.monotonic() >= self._expires_at
