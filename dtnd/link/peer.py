"""The state that a daemon's data link and control session to one neighbour share."""

from collections import Counter
from ipaddress import ip_address
from typing import NamedTuple

from dtnd.link.authentication import DatagramAuthenticator
from dtnd.link.pacer import Pacer
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair, Window
from dtnd.system.log import log, should_log


def compute_guard_time(window: Window, max_seconds: float) -> float:
    """Return how long a sender stays silent at one end of `window`: `max_seconds`, or 2% of a short one."""
    return min(max_seconds, (window.end - window.start) / 50)


class RadioReport(NamedTuple):
    """A channel measurement that an application reported at scenario time `time`."""

    snr_db: float
    csi: float
    time: float


class Peer:
    """A neighbour's address, key, planned contacts, pacer and counters."""

    def __init__(
        self, network: Network, pair: Pair, host: str, key: bytes | None, boot: int, serials: dict[str, int]
    ) -> None:
        """`pair` has this node's number and the neighbour's. `host` is the neighbour's IPv4 address.

        `boot` is this node's boot number. `serials` is what `get_highest_serials` returned before a restart.
        """
        self.local_number, self.number = pair
        self.name = network.names[self.number]
        self.config, self.settings = network.nodes[self.name], network.transport_settings[pair]
        self.host, self.key = host, key
        self.is_loopback = ip_address(host).is_loopback
        self.is_third_party = self.config.implementation != "dtnd"
        self.outbound, self.inbound = network.planned[pair], network.planned[pair[::-1]]
        self.window: Window | None = None
        """The outbound contact that is open now."""
        self.pacer = Pacer(network.scenario.speed, self.settings.queue)
        self.counts: Counter[str] = Counter()
        self.rejection_counts: Counter[str] = Counter()
        self.radio_report: RadioReport | None = None
        self._boot, self._stored_serials = boot, serials
        self._authenticators: dict[str, DatagramAuthenticator] = {}

    def create_authenticator(self, channel: str) -> DatagramAuthenticator:
        """Return a new authenticator for the datagrams of `channel`, such as "control" or "ltp"."""
        name = f"{channel} {self.number}"
        serial = self._stored_serials.get(name, 0)
        self._authenticators[name] = DatagramAuthenticator(
            self.key, channel.encode(), self.local_number, self.number, self._boot, serial
        )
        return self._authenticators[name]

    def get_highest_serials(self) -> dict[str, int]:
        """Return the highest serial number accepted on each authenticated channel."""
        return {name: channel.highest_serial for name, channel in self._authenticators.items() if channel.key}

    def get_inbound_delay(self, time: float) -> float:
        """Return the planned one-way delay from the neighbour at `time`, or else of its first contact."""
        window = self.inbound.get_window_at(time) or self.inbound.get_next_window(0)
        return window.delay if window else 0.0

    def record_rejection(self, reason: str, detail: str) -> None:
        """Count input from the neighbour that was ignored for `reason`, and log `detail`, throttled."""
        self.rejection_counts[reason] += 1
        if should_log(count := self.rejection_counts[reason]):
            hint = "; check that both nodes have the same key" if reason == "forged" else ""
            log.warning("from %s, ignored as %s (%d so far): %s%s", self.name, reason, count, detail, hint)
