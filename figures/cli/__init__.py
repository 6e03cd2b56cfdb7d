"""Shared code for the commands that read files: `lint`, `submit`, `verify_receipt` and `verify_evidence`."""
