"""State changes, each with its audit event."""
