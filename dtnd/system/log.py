"""The daemon's logger, and throttling for events that can repeat without bound."""

import logging

log = logging.getLogger("dtnd")


def should_log(event_count: int) -> bool:
    """Return whether occurrence number `event_count` is to be logged: the 1st, 2nd, 4th, 8th and so on."""
    return event_count.bit_count() == 1
