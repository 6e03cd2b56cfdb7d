"""A month of synthetic data for the `demo` command, created through the production intake and review code."""
