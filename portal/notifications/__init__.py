"""Delivers events by webhook, mail, Slack or Teams. Each app declares and publishes its own event types."""
