"""The LTP convergence layer adapter (RFC 5326, RFC 7122): runs an LTP engine per neighbour over UDP."""

import math
from functools import partial
from random import SystemRandom

from dtnd.agent.bundle import Transfer
from dtnd.cla.base import PROCESSING_MARGIN_S, ConvergenceLayerAdapter, Link
from dtnd.cla.rate_control import create_rate_control
from dtnd.link.ltp.engine import LtpEngine
from dtnd.link.ltp.extensions.engine import ExtendedLtpEngine
from dtnd.link.ltp.link_state import LtpLinkState
from dtnd.scenario.plan import Window

_MAX_BURSTS_PER_POLL = 64
"""So that other links and incoming data are not starved."""
_FULL_SOCKET_RETRY_S = 0.002


class LtpLink(Link):
    """Connects one neighbour's LTP engine to the node's UDP port, forwarder and receiver."""

    def setup(self) -> None:
        context, peer, speed = self.context, self.peer, self.context.clock.speed
        is_planned = not context.network.scenario.opportunistic
        state = LtpLinkState(
            peer.local_number,
            peer.number,
            peer.outbound if is_planned else None,
            peer.inbound if is_planned else None,
            speed,
            PROCESSING_MARGIN_S * speed,
            peer.pacer,
            peer.create_authenticator("ltp"),
            is_acknowledged=peer.settings.acknowledge,
            counts=peer.counts,
            budget=context.memory_budget,
        )
        control = create_rate_control(context.network, peer, self.forwarder.neighbour)
        engine_class = LtpEngine if peer.is_third_party else ExtendedLtpEngine
        self._engine: LtpEngine[Transfer] = engine_class(
            state,
            self.forwarder,
            self._receive_block,
            peer.record_rejection,
            control,
            context.max_block_bytes,
            SystemRandom(),
        )
        self._port = context.open_port("ltp_port")
        self._port.receivers.add_peer(peer, peer.config.ltp_port, self)
        self._unsent_burst: bytes | None = None
        self._resume_at = math.inf

    def _receive_block(self, session_number: int, block: bytes, now: float) -> None:
        sessions = self._engine.receiver
        start_time = sessions.get_start_time(session_number)
        self.receiver.receive_block(block, start_time, partial(sessions.acknowledge_block, session_number))

    @property
    def deadline(self) -> float:
        return min(self._resume_at, self._engine.deadline)

    def set_contact(self, window: Window | None, now: float) -> None:
        self._unsent_burst = None
        self._engine.set_contact(window, now)

    def apply_plan_update(self, now: float) -> None:
        self._engine.apply_plan_update(self.peer.outbound, self.peer.inbound, now)

    def get_gauges(self) -> dict[str, float]:
        return self._engine.sender.control.get_metrics()

    def cancel_transfer(self, transfer: Transfer) -> None:
        self._engine.sender.cancel_transfer(transfer)

    def recognises_datagram(self, datagram: memoryview) -> bool:
        return self._engine.owns_datagram(datagram)

    def receive_datagrams(self, datagrams: memoryview, size: int, now: float) -> None:
        if self._engine.receive_datagrams(datagrams, size, now):
            self.receiver.record_activity(now)

    def send_pending_data(self, now: float) -> None:
        peer = self.peer
        self._engine.handle_timer(now)
        self._resume_at = math.inf
        if peer.window is None:
            return
        # netem treats an offloaded send as one packet, and would lose all of it or none.
        should_offload = peer.is_loopback or not peer.window.loss
        for _ in range(_MAX_BURSTS_PER_POLL):
            burst, self._unsent_burst = self._unsent_burst or self._engine.build_burst(now), None
            if burst is None:
                if peer.pacer.next_send_time > now:
                    self._resume_at = peer.pacer.next_send_time
                return
            try:
                self._port.send_burst(burst, (peer.host, peer.config.ltp_port), should_offload)
            except BlockingIOError:
                self._unsent_burst, self._resume_at = (
                    burst,
                    now + _FULL_SOCKET_RETRY_S * self.context.clock.speed,
                )
                return
            except OSError:
                peer.counts["send_errors"] += 1  # LTP recovers it like a loss on the link.
        self._resume_at = now


class LtpAdapter(ConvergenceLayerAdapter[LtpLink]):
    link_class = LtpLink
