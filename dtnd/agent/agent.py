"""The sans-I/O entry point of the bundle protocol agent. It wires the components, which drivers call.

A driver, the daemon or the simulator, reports each event with the scenario time `now`. Afterwards it:

1. calls `control.advertise_capacity` and sends the messages in `control.outbox`;
2. calls `build_transfer` for each idle link in `ready_neighbours`;
3. delivers the bundles of the services in `inbox.ready_services`;
4. calls `handle_timers` at `deadline`.

It sends no acknowledgement and no control message until the bundles stored before it are on disk.
"""

import math
from random import Random
from typing import Any

from dtnd.agent import registry
from dtnd.agent.admission import BundleAdmission
from dtnd.agent.bundle import Neighbour, Transfer
from dtnd.agent.congestion.controller import Controller
from dtnd.agent.control_protocol import ControlProtocol
from dtnd.agent.deferral import Deferral
from dtnd.agent.expiring_ids import ExpiringIdSet
from dtnd.agent.fragmentation import Fragmentation
from dtnd.agent.node_view import NodeView
from dtnd.agent.retention import Retention
from dtnd.agent.routes import RouteSearch
from dtnd.agent.state import AgentState
from dtnd.agent.topology import get_topology
from dtnd.agent.transfer_manager import TransferManager
from dtnd.errors import UserError
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Plan, Window
from dtnd.wire.ids import RangeSet


class Agent:
    """One node's decisions. Every copy of a bundle enters and leaves the node through it."""

    def __init__(self, network: Network, name: str, random: Random, processing_margin_s: float = 1.0) -> None:
        self.network = network
        """For drivers. No component or algorithm receives it, because it holds the actual contacts."""
        self.config = config = network.nodes[name]
        self.number = number = config.id
        self.random = random
        self.processing_margin_s = processing_margin_s
        """Scenario seconds allowed for a response, beyond the round trip."""
        self._plan, is_planned = network.planned, not network.scenario.opportunistic
        self.plan = network.planned if is_planned else None
        """The planned contacts. None in an opportunistic run."""
        self.routes = RouteSearch(network, number)
        """For drivers. Unlike `view.routes`, it searches the contacts of an opportunistic run too."""
        self.ready_neighbours: set[int] = set()
        """The node numbers for which `build_transfer` may return a transfer."""
        router_class, router_settings = registry.load_router(network, name)
        controller_class, controller_settings = registry.load_controller(network, name)
        topology = get_topology(network)
        neighbours = [
            Neighbour(
                network.nodes[network.names[other]], config.buffer, network.transport_settings[number, other]
            )
            for other in topology.neighbours[number]
        ]

        self._state = state = AgentState(config, neighbours, router_class.replicates, processing_margin_s)
        self.buffer, self.inbox, self.neighbours = state.buffer, state.inbox, state.neighbours
        self.timers, self.hooks, self.accounting = state.timers, state.hooks, state.accounting
        self.history, self.arrived_ids = state.history, state.history.arrived
        self.retention = retention = Retention(state)
        self.abandoned_transfers = retention.abandoned_transfers
        self.control = control = ControlProtocol(state, retention)
        self.admission = BundleAdmission(state, retention, control)
        self.deferral = Deferral(state, retention)
        self.transfers = TransferManager(state, retention, control, self.deferral, is_planned)
        self.fragmentation = Fragmentation(
            state, retention, self.transfers, self.deferral, topology, self.routes if is_planned else None
        )
        retention.on_queued = self.fragmentation.watch_bundles
        self.view = view = NodeView(
            number=number,
            random=random,
            processing_margin_s=processing_margin_s,
            topology=topology,
            plan=self.plan,
            routes=self.routes if is_planned else RouteSearch(network, number, Plan({})),
            buffer=state.buffer,
            inbox=state.inbox,
            seen_ids=state.history.seen,
            neighbours=state.neighbours,
            active_neighbours=state.active_neighbours,
            ready_neighbours=self.ready_neighbours,
            timers=state.timers,
            drop=retention.drop_bundles,
            expire_bundles=retention.expire_bundles,
            renote=retention.replace_note,
            request_fragments=self.fragmentation.request_fragments,
            send_message=control.send_message,
            schedule_query=control.schedule_query,
            request_advertisement=control.request_advertisement,
            count_action=state.accounting.count_action,
            add_hooks=state.hooks.add,
        )
        self.router = view.router = state.router = router_class(
            view, registry.get_short_name(config.router), router_settings
        )
        self.controller = view.controller = state.controller = controller_class(
            view, registry.get_short_name(config.congestion), controller_settings
        )
        if controller_class.permit is not Controller.permit:
            self.transfers.permit = self.controller.permit
        for listener in (self.router, self.controller, self.fragmentation, self.deferral):
            self.hooks.add(listener)
        self._enable_receipts()

    @property
    def deadline(self) -> float:
        """The scenario time at which the driver must call `handle_timers`."""
        return min(self.timers.next_deadline, self.buffer.next_expiry)

    def handle_timers(self, now: float) -> None:
        """Drop the expired bundles and run the timers that are due at `now`."""
        self.retention.expire_bundles(now)
        if now >= self.timers.next_deadline:
            self.timers.run_due(now)

    def build_transfer(self, number: int, now: float) -> Transfer | None:
        """Return the next transfer for the idle link to neighbour `number`, or None if nothing may be sent.

        The transfer ends in `acknowledge_transfer` or `fail_transfer`, or appears in `abandoned_transfers`.
        """
        while transfer := self.transfers.build_transfer(self.neighbours[number], now):
            if len(transfer.bundles) > 1 or not self.fragmentation.intercept_transfer(transfer, now):
                break
        return transfer

    def set_contact(self, number: int, window: Window | None, now: float) -> None:
        """Open the link to neighbour `number` for `window`, or close it if `window` is None.

        In an opportunistic run the window's end is replaced with infinity: a real node cannot know it.
        """
        neighbour = self.neighbours[number]
        if window and self.plan is None:
            window = Window(window.start, math.inf, *window[2:])
        was_open, neighbour.window = neighbour.window is not None, window
        neighbour.is_silent = neighbour.has_declined = False
        self.router.reconsider(neighbour)
        if window:
            self.ready_neighbours.add(number)
            self._update_can_respond(neighbour, now)
        if window and not was_open:
            self._state.active_neighbours[number] = neighbour
            neighbour.query_count, neighbour.contact_start = 0, now
            self.history.prune_expired(now)
            for hook in self.hooks.on_contact:
                hook(neighbour, now)
            self.control.send_greeting(neighbour, now)
        elif was_open and not window:
            del self._state.active_neighbours[number]
            neighbour.has_summary, neighbour.known_ids, neighbour.migration_queue = False, RangeSet(), []
            self.control.cancel_query(neighbour)
            for hook in self.hooks.on_contact_end:
                hook(neighbour, now)

    def _update_can_respond(self, neighbour: Neighbour, now: float) -> None:
        """Set `can_respond` of an active `neighbour`. Without a plan, only an open return link counts."""
        timeline = self._plan[neighbour.number, self.number]
        return_window = timeline.get_next_window(now) if self.plan else timeline.get_window_at(now)
        neighbour.can_respond = bool(
            return_window
            and neighbour.window
            and not neighbour.is_third_party
            and return_window.start + return_window.delay < neighbour.window.end
        )

    def apply_plan_update(self, plan: Plan, now: float) -> None:
        """Replace the planned contacts with `plan`, and route the waiting bundles again.

        A plan equal to the current one changes nothing. Transfers continue if they can. The driver
        then calls `set_contact` for each link whose window at `now` has changed.
        Raise UserError if `plan` has a direction that is not a link of the scenario.
        """
        if unknown_pairs := plan.timelines.keys() - self.view.topology.is_acknowledged.keys():
            sender, receiver = min(unknown_pairs)
            raise UserError(
                f"the new plan has contacts from ipn:{sender} to ipn:{receiver}, which is not a link of the "
                "running scenario; restart the node to add a link"
            )
        changed_pairs = {
            pair
            for pair in plan.timelines.keys() | self._plan.timelines.keys()
            if (plan[pair].windows, plan[pair].period) != (self._plan[pair].windows, self._plan[pair].period)
        }
        if not changed_pairs:
            return
        self._plan, self.routes = plan, RouteSearch(self.network, self.number, plan)
        for neighbour in self._state.active_neighbours.values():
            self._update_can_respond(neighbour, now)
        if self.plan is None:
            return
        # A router may index bundles by properties of the plan, so they leave its queues under the old one.
        waiting_bundles = list(self.view.droppable())
        self.router.withdraw_bundles(waiting_bundles)
        self.plan = self.view.plan = plan
        self.view.routes = self.fragmentation.routes = self.routes
        self._enable_receipts()
        for hook in self.hooks.on_plan_update:
            hook(now)
        for neighbour in self.neighbours.values():
            self.router.reconsider(neighbour)
        self.retention.requeue_bundles(waiting_bundles, now)
        self.transfers.abandon_stranded_transfers(plan, changed_pairs, now)

    def _enable_receipts(self) -> None:
        """Turn delivery receipts on if the scenario, or else the controller, requests them."""
        is_enabled = self.config.receipts
        if not self.history.receipts and (
            self.controller.wants_receipts() if is_enabled is None else is_enabled
        ):
            self.history.receipts = ExpiringIdSet()

    def shift_expiry(self, seconds: float) -> None:
        """Add `seconds` to every expiry time, after the clock stepped forward by that whole number."""
        self.buffer.shift_expiry(seconds)
        for id_set in self.history.get_id_sets():
            id_set.shift_expiry(seconds)

    def save_learned(self) -> dict[str, Any]:
        """Return the learned state of the router and the controller, by algorithm name."""
        states = {algorithm.name: algorithm.save() for algorithm in (self.router, self.controller)}
        return {name: state for name, state in states.items() if state is not None}

    def restore_learned(self, learned: dict[str, Any]) -> None:
        """Load a result of `save_learned`. Raise UserError if an algorithm cannot read its state."""
        for algorithm in (self.router, self.controller):
            if algorithm.name in learned:
                try:
                    algorithm.restore(learned[algorithm.name])
                except (LookupError, TypeError, ValueError, AttributeError) as error:
                    raise UserError(
                        f"the learned state of '{algorithm.name}' at ipn:{self.number} cannot be read "
                        f"({error!r}); start without those learners"
                    ) from None
