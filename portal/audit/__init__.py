"""The audit trail. Each app declares the actions that it records in its `actions` module."""
