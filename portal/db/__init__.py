"""Database connections, advisory locks, the private cluster and backups."""
