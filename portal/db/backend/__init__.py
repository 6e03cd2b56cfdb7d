"""Django's PostgreSQL backend, extended to handle stalled statements, failovers and connection poolers."""
