"""Transfers that a link cannot carry. Their bundles stay stored, and do not block those behind them."""

from dtnd.agent.bundle import Transfer
from dtnd.processing.forwarding import Forwarder
from dtnd.system.log import log, should_log


class DeferredTransfers:
    """One link's deferred transfers.

    They stay open, so that the router does not offer them again, but do not count as in flight.
    """

    def __init__(self, forwarder: Forwarder, neighbour_name: str) -> None:
        self._forwarder, self._neighbour_name = forwarder, neighbour_name
        self._sizes: dict[Transfer, int] = {}
        self._total_count = 0

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, transfer: Transfer, cause: str) -> None:
        """Defer `transfer` if it is still open, and log `cause`, throttled."""
        if transfer.is_open:
            self._sizes[transfer] = transfer.size
            transfer.neighbour.in_flight_bytes -= transfer.size
            self._total_count += 1
            if should_log(count := self._total_count):
                log.warning("deferred a bundle for %s (%d so far): %s", self._neighbour_name, count, cause)

    def discard(self, transfer: Transfer) -> None:
        transfer.neighbour.in_flight_bytes += self._sizes.pop(transfer, 0)

    def requeue_all(self, now: float) -> None:
        """Return every deferred transfer's bundles to the router."""
        for transfer in list(self._sizes):
            self.discard(transfer)
            self._forwarder.on_transfer_failed(transfer, False, now)
