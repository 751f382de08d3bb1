"""A node's state as plain values, for `dtnd status`, the live view and the metrics."""

import math
from dataclasses import asdict
from itertools import islice
from typing import Any

from dtnd.agent.agent import Agent
from dtnd.agent.record import RunRecord
from dtnd.application.services import NodeServices
from dtnd.daemon.blocked import BlockageMonitor
from dtnd.daemon.links import Adjacency, LinkManager


def _replace_infinite(value: float) -> float | None:
    """Return `value`, or None if it is not finite, which JSON cannot represent."""
    return value if math.isfinite(value) else None


def _describe_neighbour(adjacency: Adjacency, agent: Agent, now: float) -> dict[str, Any]:
    peer, _, control, link = adjacency
    neighbour = agent.neighbours[peer.number]
    windows = (
        islice(peer.outbound.iter_windows_after(now), 3)
        if agent.plan
        else [peer.window]
        if peer.window
        else []
    )
    return {
        "name": peer.name,
        "id": peer.number,
        "up": peer.window is not None,
        "silent": neighbour.is_silent,
        "keyed": peer.key is not None,
        "transport": peer.settings.transport,
        "heard_s": _replace_infinite(neighbour.last_received_time),
        "free_bytes": neighbour.free_bytes,
        "in_flight_bytes": neighbour.in_flight_bytes,
        "next_contacts": [
            {
                "start_s": window.start,
                "end_s": _replace_infinite(window.end),
                "rate_bit_s": _replace_infinite(window.rate),
                "delay_s": window.delay,
            }
            for window in windows
        ],
        "clock_offset_s": control.clock_offset_s,
        "clock_differs": control.has_clock_mismatch,
        "plan_differs": control.has_plan_mismatch,
        "gauges": link.get_gauges(),
        "counts": dict(peer.counts),
        "rejected": dict(peer.rejection_counts),
    }


def build_status(
    node: NodeServices, links: LinkManager, blockages: BlockageMonitor, record: RunRecord
) -> dict[str, Any]:
    """Return the object that `dtnd status --json` prints."""
    agent, store, now = node.agent, node.store, node.clock.get_time()
    buffer, controller = agent.buffer, agent.controller
    return {
        "name": node.network.names[agent.number],
        "id": agent.number,
        "time_s": now,
        "speed": node.clock.speed,
        "router": agent.router.name,
        "buffer": {
            "used_bytes": buffer.used_bytes,
            "capacity_bytes": buffer.capacity,
            "bundles": len(buffer),
            "awaiting_application_bytes": agent.inbox.used_bytes,
        },
        "blocked": [blockage._asdict() for blockage in blockages.find_blockages(now)],
        "congestion": {
            "controller": controller.name,
            "state": controller.state,
            "reward": controller.reward,
            "q": controller.q_values(),
        },
        "books": agent.accounting.counters.to_plain(),
        "traffic": asdict(record.traffic_counters),
        "store": {
            "commits": store.committer.commit_count,
            "failure": store.committer.failure or store.disk.full_reason,
        },
        "datagrams_from_strangers": links.unknown_source_count,
        "neighbours": [
            _describe_neighbour(adjacency, agent, now) for adjacency in links.adjacencies.values()
        ],
    }
