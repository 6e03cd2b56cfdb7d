"""Validation of a figure: a pure function of its JSON and a registry snapshot."""
