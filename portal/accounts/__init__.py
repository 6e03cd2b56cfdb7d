"""People, services, API keys and authentication."""
