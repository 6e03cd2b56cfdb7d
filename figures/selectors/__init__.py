"""Read-only queries over stored submissions."""
