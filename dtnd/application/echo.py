"""The echo service, which returns each ping's payload to its source."""

from dtnd.agent.bundle import Bundle, Flow
from dtnd.application.sending import RESERVED_SERVICES
from dtnd.application.services import NodeServices
from dtnd.processing.delivery import read_deliverable_bundles
from dtnd.processing.transmission import BundleOptions
from dtnd.wire import BytesLike
from dtnd.wire.bundle import IS_ADMINISTRATIVE, Primary, read_primary
from dtnd.wire.eid import ECHO_SERVICE

_MAX_ECHO_BYTES = 16 << 20


def reply_to_pings(node: NodeServices, now: float) -> None:
    """Deliver every bundle that waits for the echo service, and create its reply."""
    agent = node.agent
    while True:
        if (pings := read_deliverable_bundles(agent.inbox, node.store, ECHO_SERVICE)).bundles:
            agent.retention.remove_delivered(pings.bundles, now)
            for ping, start, payload in zip(
                pings.bundles, [0, *pings.ends], pings.list_payloads(), strict=False
            ):
                _create_reply(node, ping, read_primary(pings.data, start), payload, now)
        elif reassembled := agent.inbox.pop_reassembled(ECHO_SERVICE):
            is_within_limit = reassembled.size <= _MAX_ECHO_BYTES
            primary = node.reassembler.read_primary_block(reassembled) if is_within_limit else None
            data = b"".join(node.reassembler.read_payload_chunks(reassembled)) if primary else b""
            agent.retention.remove_delivered(reassembled.fragments, now)
            if primary and len(data) == reassembled.size:
                _create_reply(node, reassembled, primary, data, now)
        else:
            return


def _create_reply(node: NodeServices, ping: Bundle, primary: Primary, payload: BytesLike, now: float) -> None:
    """Reply to `ping`, unless it is from a built-in service or an unknown node, or is a status report."""
    flow = ping.flow
    is_from_application = not (flow.source_service in RESERVED_SERVICES or primary.flags & IS_ADMINISTRATIVE)
    if is_from_application and flow.source in node.network.names:
        reply = Flow(
            flow.destination, flow.source, flow.source_service, flow.lifetime, flow.priority, ECHO_SERVICE
        )
        node.transmitter.create_bundles(
            reply, [payload], BundleOptions(primary.source, primary.destination), now
        )
