from portal import jobs
from registry.services import has_due_changes, publish_next_due_change


@jobs.register_job(interval_seconds=0.5)
def publish_scheduled_changes() -> None:
    """Publish every due change in schedule order, each in its own transaction."""
    while has_due_changes():
        publish_next_due_change()
