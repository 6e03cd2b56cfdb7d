"""Process setup: glibc malloc tuning for the workers and the private database, and stop signal handling."""

import signal
from collections.abc import Callable

MALLOC_ENVIRONMENT = {
    # With one arena per thread, a worker would retain the sum of its threads' peak memory.
    "MALLOC_ARENA_MAX": "1",
    # Reuse freed pages for typical batches, since page faults are slow, but return those of a large batch to the OS.
    "MALLOC_MMAP_THRESHOLD_": str(4 * 1024 * 1024),
    "MALLOC_TRIM_THRESHOLD_": str(32 * 1024 * 1024),
}


def register_stop_handler(handler: Callable[[int], None]) -> None:
    """Call `handler` with the signal number on SIGINT, SIGTERM and, unless it is ignored by `nohup`, SIGHUP."""
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        is_under_nohup = signal_number == signal.SIGHUP and signal.getsignal(signal_number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(signal_number, lambda signal_number, frame: handler(signal_number))
