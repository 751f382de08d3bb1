"""The base class of congestion controllers. By default it only declines bundles that do not fit."""

from collections.abc import Mapping
from typing import Any, ClassVar

from dtnd.agent.algorithm import Algorithm
from dtnd.agent.bundle import Bundle, Neighbour, Transfer
from dtnd.agent.routes import Route
from dtnd.scenario.plan import Pair


class Controller(Algorithm):
    advertises: ClassVar[bool] = False
    """Whether to advertise changes in free capacity during a contact, and not only at its start."""
    sees_every_arrival: ClassVar[bool] = False
    """Whether `admit` is also called for bundles that fit."""
    detail_schemas: ClassVar[Mapping[str, Any]] = {}
    """In a built-in controller, the pydantic type of an advertisement's detail, by its leading tag."""

    state = ""
    """NC, PC, DC or C, in a controller that has congestion states."""
    reward = 0.0
    """The learner's cumulative reward."""
    period = 1.0
    """The generation period over the nominal one: a source creates one in this many scenario messages."""
    doubts: Mapping[Pair, float] = {}
    """For CGR, by link less reliable than planned: the probability that a contact delivers a bundle."""

    def wants_receipts(self) -> bool:
        """Return whether to gossip delivery receipts, if the scenario does not set `receipts`."""
        return False

    def allowance(self, bundle: Bundle, now: float) -> int:
        """Return the bytes of `bundle` and its successors in the flow that may enter without `admit`."""
        return self.node.buffer.free_bytes

    def limit_backlog(self, bundle: Bundle, free_bytes: int, now: float) -> int:
        """Return how many of `free_bytes` the flow of `bundle`, which ends at this node, may take.

        It replaces `allowance` and `admit` for a service that has a receiver, and for fragments.
        """
        return free_bytes

    def admit(self, bundle: Bundle, now: float) -> bool:
        """Free capacity with `node.drop` for a `bundle` that exceeds the allowance, or return False.

        The bundle, from a neighbour or an application, is stored if the result is True and it then fits.
        """
        return False

    def room(self, now: float) -> int:
        """Return the bytes to advertise: those free, plus those that `admit` would free."""
        return self.node.buffer.free_bytes

    def get_advertisement_detail(self, now: float) -> Any:
        """Return plain values to send with each advertisement. They become `Neighbour.detail`."""
        return None

    def order(self, bundles: list[Bundle], neighbour: Neighbour) -> list[Bundle]:
        """Return `bundles`, passed in order of arrival, in sending order. CGR does not call this."""
        return bundles

    def permit(self, bundles: list[Bundle], transfer: Transfer, now: float) -> int:
        """Return how many of the leading `bundles`, which share an endpoint, may join `transfer`.

        The rest are offered again when the neighbour advertises, or on `node.router.retry`.
        """
        return len(bundles)

    def spills(self, best: Route, now: float) -> bool:
        """Return whether CGR should also use routes slower than `best` that depart now."""
        return False

    def follows(self, bundle: Bundle, route: Route, best: Route, now: float) -> bool:
        """Return whether CGR may send `bundle` on `route` now, and so any similar one expiring sooner."""
        return True

    def precedence(self, bundle: Bundle, neighbour: Neighbour, now: float) -> float:
        """Return CGR's sort key among one source's bundles of one priority. The lowest is sent first."""
        return 0.0

    def q_values(self) -> dict[str, float]:
        """Return the learned action values, keyed by "STATE/action"."""
        return {}
