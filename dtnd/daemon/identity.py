"""The node identity that persists across restarts: node number, time zero and counters."""

import secrets
import time
from pathlib import Path
from zlib import crc32

from dtnd.errors import UserError
from dtnd.processing.clock import is_wall_clock_set
from dtnd.scenario.model import Scenario, Traffic
from dtnd.scenario.network import Network
from dtnd.scenario.traffic import iter_messages
from dtnd.storage.database import Change, Database
from dtnd.storage.record_format import META
from dtnd.wire.canonical import encode_canonical
from dtnd.wire.packing import pack

SEQUENCE_LEASE = 1 << 20
"""How far the stored sequence number leads the current one, as bundles may be sent before their commit."""


def _encode_traffic(traffic: Traffic) -> str:
    """Return the checksum input for `traffic`. The keys and their order are part of store format 1."""
    fields = {
        "sources": traffic.sources,
        "destinations": traffic.destinations,
        "size": traffic.size,
        "interval": traffic.interval,
        "lifetime": traffic.lifetime,
        "priority": traffic.priority,
        "start": traffic.start,
        "end": traffic.end,
        "count": traffic.count,
        "messages": traffic.messages,
        "file": traffic.file,
    }
    return f"Traffic({', '.join(f'{key}={encode_canonical(value)}' for key, value in fields.items())})"


def compute_traffic_checksum(scenario: Scenario) -> int:
    """Return the CRC-32 of the settings that determine the scenario's messages, as in store format 1."""
    tables = ", ".join(map(_encode_traffic, scenario.traffic))
    return crc32(f"([{tables}], {scenario.seed:d}, {encode_canonical(scenario.duration)})".encode())


def _choose_first_sequence(stored_sequence: int | None) -> int:
    """Return `stored_sequence` plus a random increment, so that two starts from one store use distinct ids.

    The increment is large if the clock is unset, because no creation time then distinguishes bundles. That
    result stays below 2**32, since ION relays no larger sequence number unchanged.
    """
    if is_wall_clock_set():
        return 0 if stored_sequence is None else stored_sequence + secrets.randbits(12)
    return ((stored_sequence or 0) + secrets.randbits(26)) % (1 << 32)


class Identity:
    """The `identity` entry of the META table, advanced for this start of the node."""

    def __init__(self, network: Network, name: str, database: Database, state_directory: Path) -> None:
        """Raise UserError if `database` belongs to another node, or a timed plan has no time zero."""
        self._node_number = number = network.nodes[name].id
        self._saved = saved = database.get(META, b"identity") or {}
        if saved.get("node", number) != number:
            raise UserError(
                f"{state_directory}: holds the state of ipn:{saved['node']}, and '{name}' is ipn:{number}; "
                f"give it id = {saved['node']} if it is that node, and otherwise its own --state"
            )
        self.incarnation: int = secrets.randbits(32)
        """Random at each start, because the store may be a backup whose sequence numbers were since used."""
        self.boot_number: int = max(saved.get("boot", 0) + 1, int(time.time()))
        """The boot number. At least the Unix time, so that it increases even if the store was deleted."""
        self.sequence = _choose_first_sequence(saved.get("sequence"))
        start = network.scenario.start
        self.has_explicit_zero: bool = start is not None or saved.get("zero_given", False)
        """If false, time zero is this node's first start, which its neighbours do not share."""
        if network.is_timed and not self.has_explicit_zero:
            raise network.build_config_error(
                "start",
                "this plan is timed, so its nodes need one time zero; give each the same --start, "
                f"such as {time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())}",
            )
        self.time_zero: float = start.timestamp() if start else saved.get("zero", int(time.time()))
        self._speed = network.scenario.speed
        is_same_run = saved.get("zero") == self.time_zero
        self.offered_count: int = saved["offered"] if is_same_run else 0
        """The number of scenario messages offered since this time zero."""
        self._traffic_checksum = compute_traffic_checksum(network.scenario)
        self._has_traffic_changed = is_same_run and saved["traffic"] != self._traffic_checksum
        self.highest_serials: dict[str, int] = saved.get("newest", {})
        """The highest serial number accepted on each authenticated channel, for replay protection."""

    def skip_changed_traffic(self, network: Network, now: float) -> None:
        """If the scenario's traffic changed, count the messages due before `now` as already offered."""
        if self._has_traffic_changed:
            self.offered_count = sum(1 for _ in iter_messages(network, now, self._node_number))

    def commit_counters(self, database: Database) -> OSError | None:
        """Commit the boot number and sequence lease; call before sending. Return the write error, if any."""
        # Plan-dependent fields are left to the next commit, because a reload may still be rejected.
        counters = {"boot": self.boot_number, "sequence": self.sequence + SEQUENCE_LEASE}
        try:
            database.commit_changes(
                [(META, b"identity", pack(self._saved | counters))] if self._saved else self.get_changes()
            )
        except OSError as error:
            return error
        return None

    def get_changes(self, lease: int = SEQUENCE_LEASE) -> list[Change]:
        """Return the database change that stores the identity, with `lease` sequence numbers reserved."""
        state = {
            "node": self._node_number,
            "boot": self.boot_number,
            "zero": self.time_zero,
            "sequence": self.sequence + lease,
            "offered": self.offered_count,
            "zero_given": self.has_explicit_zero,
            "traffic": self._traffic_checksum,
            "speed": self._speed,
            "newest": self.highest_serials,
        }
        return [(META, b"identity", pack(state))]
