from django.dispatch import Signal

# Sent with `url` and `key` when `serve` creates the first service. Receivers return usage instructions to print.
first_service_added = Signal()
