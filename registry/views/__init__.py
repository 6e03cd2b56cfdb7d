"""Admin pages for changes and revisions."""
