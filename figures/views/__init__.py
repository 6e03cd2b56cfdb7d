"""Admin pages for figures."""
