"""The messages that sources offer, determined only by the scenario and its seed."""

import heapq
import math
from collections.abc import Iterator
from itertools import count, takewhile
from random import Random
from typing import NamedTuple

from dtnd.scenario.model import PRIORITIES, Traffic
from dtnd.scenario.network import Network

_SERIAL_BITS = 40


class Message(NamedTuple):
    """One offered message.

    Times are scenario seconds, nodes are ipn numbers, and `priority` indexes PRIORITIES.
    """

    time: float
    number: int
    """The traffic table's index and the message's serial number in it; see `format_message_id`."""
    source: int
    destination: int
    size: int
    lifetime: float
    priority: int


def _iter_listed_messages(network: Network, index: int, traffic: Traffic) -> Iterator[Message]:
    """Iterate in time order over the explicit messages of traffic table `index`."""
    nodes, first_number, priority = network.nodes, index << _SERIAL_BITS, PRIORITIES.index(traffic.priority)
    listed = [
        Message(
            time,
            first_number + serial,
            nodes[source].id,
            nodes[destination].id,
            size,
            traffic.lifetime,
            priority,
        )
        for serial, (time, _, source, destination, size) in enumerate(traffic.messages or ())
        if traffic.start <= time < traffic.end
    ]
    return iter(sorted(listed)[: traffic.count])


def _iter_random_messages(network: Network, index: int, traffic: Traffic) -> Iterator[Message]:
    """Iterate in time order over the messages that traffic table `index` draws from the seed."""
    assert traffic.sources and traffic.destinations and traffic.size and traffic.interval
    random = Random(f"traffic {index} {network.scenario.seed}")
    destinations = network.resolve_node_numbers(traffic.destinations)
    destination_set = set(destinations)
    sources = [
        source for source in network.resolve_node_numbers(traffic.sources) if destination_set != {source}
    ]
    (min_size, max_size), (min_interval, max_interval) = traffic.size, traffic.interval
    first_number, priority = index << _SERIAL_BITS, PRIORITIES.index(traffic.priority)
    start, end, lifetime = traffic.start, traffic.end, traffic.lifetime
    time = start
    for serial in count() if traffic.count is None else range(traffic.count):
        if time >= end:
            return
        source = destination = sources[0] if len(sources) == 1 else random.choice(sources)
        while destination == source:
            destination = destinations[0] if len(destinations) == 1 else random.choice(destinations)
        size = min_size if min_size == max_size else random.randint(min_size, max_size)
        yield Message(time, first_number + serial, source, destination, size, lifetime, priority)
        # A fixed interval is multiplied, not summed, so that rounding does not drift.
        time = (
            start + (serial + 1) * min_interval
            if min_interval == max_interval
            else time + random.uniform(min_interval, max_interval)
        )


def iter_messages(network: Network, until: float = math.inf, source: int | None = None) -> Iterator[Message]:
    """Iterate in time order over the messages offered before `until`; only node `source`'s if it is set."""
    streams = [
        _iter_random_messages(network, index, traffic)
        if traffic.sources
        else _iter_listed_messages(network, index, traffic)
        for index, traffic in enumerate(network.scenario.traffic)
        if source is None or not traffic.sources or source in network.resolve_node_numbers(traffic.sources)
    ]
    offered = takewhile(lambda message: message.time < until, heapq.merge(*streams))
    return offered if source is None else (message for message in offered if message.source == source)


def format_message_id(network: Network, number: int) -> str:
    """Return the id of the message whose `Message.number` is `number`.

    A listed message has its own id. Generated ids are M1, M2, ... in the first table, then T1M1, T2M1, ...
    """
    index, serial = divmod(number, 1 << _SERIAL_BITS)
    if listed := network.scenario.traffic[index].messages:
        return listed[serial][1]
    return f"T{index}M{serial + 1}" if index else f"M{serial + 1}"
