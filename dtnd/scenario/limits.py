"""Limits on the work that a scenario expands to. Counts are estimated, without generating anything."""

import math

from dtnd.scenario.model import Traffic
from dtnd.scenario.network import Network

MAX_DURATION_S = 1e10
"""Up to this time, a float has a resolution of two microseconds."""
MAX_MESSAGES = 50_000_000
MAX_REPETITIONS = 1_000_000
MAX_REPEATED_CONTACTS = 50_000_000
MIN_REPEAT_S = 1e-3
MIN_INTERVAL_S = 1e-6
"""The minimum mean interval of traffic that exceeds MAX_MESSAGES."""


def estimate_message_count(traffic: Traffic, until: float) -> float:
    """Return the expected number of messages before `until` seconds.

    If the interval is too small to advance the time, return `traffic.count`, or infinity if there is none.
    """
    count = math.inf if traffic.count is None else traffic.count
    if traffic.interval is None:
        return min(count, len(traffic.messages or ()))
    end, mean_interval = min(traffic.end, until), sum(traffic.interval) / 2
    if end <= traffic.start:
        return 0
    if traffic.start + mean_interval == traffic.start or end + mean_interval == end:
        return count
    return min(count, (end - traffic.start) / mean_interval)


def check_event_rates(network: Network) -> None:
    """Raise UserError if `repeat` or a traffic interval is too short for any command.

    Totals are not limited here, because a daemon runs indefinitely.
    """
    if (repeat := network.scenario.repeat) and repeat < MIN_REPEAT_S:
        raise network.build_config_error(
            "repeat", f"{repeat:g} s is below the limit of {MIN_REPEAT_S:g} s; raise it"
        )
    for index, traffic in enumerate(network.scenario.traffic):
        mean_interval = sum(traffic.interval) / 2 if traffic.interval else math.inf
        if (
            mean_interval < MIN_INTERVAL_S
            and estimate_message_count(traffic, network.scenario.duration or math.inf) > MAX_MESSAGES
        ):
            raise network.build_config_error(
                f"traffic.{index}.interval",
                f"a mean of {mean_interval:g} s gives more than {MAX_MESSAGES:,} messages; "
                "use a longer interval, or add a count",
            )


def check_traffic_size(network: Network) -> None:
    """Raise UserError if the duration exceeds MAX_DURATION_S or its messages exceed MAX_MESSAGES."""
    scenario, duration = network.scenario, network.duration
    if duration > MAX_DURATION_S:
        raise network.build_config_error(
            "duration", f"{duration:g} s is above the limit of {MAX_DURATION_S:g} s; shorten it"
        )
    message_counts = [estimate_message_count(traffic, duration) for traffic in scenario.traffic]
    if sum(message_counts) > MAX_MESSAGES:
        index = message_counts.index(max(message_counts))
        raise network.build_config_error(
            f"traffic.{index}",
            f"the run would offer {sum(message_counts):.3g} messages in {duration:g} s, and the limit is "
            f"{MAX_MESSAGES:,}; use a longer interval, a lower count or a shorter duration",
        )


def check_run_size(network: Network) -> None:
    """Raise UserError if the duration, messages, plan repetitions or contacts of a run exceed the limits."""
    check_traffic_size(network)
    scenario, duration = network.scenario, network.duration
    for plan in (network.planned, network.actual) if scenario.repeat else ():
        contact_count = sum(len(timeline.windows) for timeline in plan.timelines.values() if timeline.period)
        repetitions = duration / (scenario.repeat or math.inf)
        if contact_count and (
            repetitions > MAX_REPETITIONS or contact_count * repetitions > MAX_REPEATED_CONTACTS
        ):
            raise network.build_config_error(
                "repeat",
                f"{scenario.repeat:g} s gives {repetitions:.3g} repetitions and "
                f"{contact_count * repetitions:.3g} contacts in {duration:g} s, and the limits are "
                f"{MAX_REPETITIONS:,} and {MAX_REPEATED_CONTACTS:,}; raise 'repeat' or shorten 'duration'",
            )
