"""Wires one node's components together, and runs their poll loop. Only this module knows all of them."""

from collections import Counter
from contextlib import AsyncExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from dtnd.agent.agent import Agent
from dtnd.agent.bundle import split_runs
from dtnd.agent.record import RunRecord
from dtnd.agent.routes import RouteSearch
from dtnd.agent.workload import Workload
from dtnd.application.connection import ApplicationConnection
from dtnd.application.echo import reply_to_pings
from dtnd.application.protocol import MAX_PAYLOAD_BYTES
from dtnd.application.services import NodeServices
from dtnd.application.traffic import TrafficService
from dtnd.application.upload import drop_unfinished_uploads
from dtnd.cla.base import PROCESSING_MARGIN_S, AdapterContext
from dtnd.cla.keys import read_key_file_versions, resolve_neighbours
from dtnd.cla.sockets import SocketPool, resolve_host
from dtnd.daemon.blocked import BlockageMonitor
from dtnd.daemon.clock_monitor import ClockMonitor
from dtnd.daemon.identity import SEQUENCE_LEASE, Identity
from dtnd.daemon.links import LinkManager
from dtnd.daemon.status import build_status
from dtnd.link.ltp.link_state import MemoryBudget
from dtnd.link.peer import Peer
from dtnd.processing.clock import CLOCK_KEY, Clock
from dtnd.processing.decoding import BundleDecoder
from dtnd.processing.forwarding import BundleRewriter, Forwarder
from dtnd.processing.fragmentation import Fragmenter
from dtnd.processing.incarnations import IncarnationIndex
from dtnd.processing.node_directory import DIRECTORY_KEY, NodeDirectory
from dtnd.processing.reassembly import Reassembler
from dtnd.processing.reception import BlockReceiver
from dtnd.processing.status_reports import StatusReporter
from dtnd.processing.transmission import Transmitter
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Plan
from dtnd.storage.database import Change, Database
from dtnd.storage.delivered_ids import DeliveredIdLog
from dtnd.storage.record_format import META
from dtnd.storage.run_record import RunRecordWriter, read_record_without_rows
from dtnd.storage.store import Store
from dtnd.system.log import log
from dtnd.system.memory import get_memory_limit
from dtnd.system.scheduler import PollScheduler
from dtnd.wire.eid import ECHO_SERVICE
from dtnd.wire.ids import SEQUENCE_MASK, get_first_id

_MAX_BLOCK_OVERHEAD_BYTES = 16 << 20


class ProcessState(NamedTuple):
    """The resources and settings that outlive a restart of the node within its process."""

    name: str
    database: Database
    key_directory: Path
    socket_pool: SocketPool
    connections: set[ApplicationConnection]
    initial_learners: dict[str, Any]
    """The algorithms' saved state, for a node whose store has none."""


class Daemon:
    """One running node. A restart within the process replaces it."""

    def __init__(self, network: Network, process: ProcessState, exit_stack: AsyncExitStack) -> None:
        """Load the node from its store and open its links. `exit_stack` closes what this opens."""
        name, database = process.name, process.database
        self.network, self._connections, self.scheduler = network, process.connections, PollScheduler()
        self.host = resolve_host(network, name, network.nodes[name].listen)
        self._identity = identity = Identity(network, name, database, database.path.parent)
        commit_error = identity.commit_counters(database)
        self.clock = clock = Clock(identity.time_zero, network, database.get(META, CLOCK_KEY))
        identity.skip_changed_traffic(network, clock.get_time())
        random = Random(f"node {name} {network.scenario.seed}")
        self.agent = agent = Agent(network, name, random, PROCESSING_MARGIN_S * clock.speed)
        agent.admission.next_id = get_first_id(agent.number, identity.incarnation) + identity.sequence
        self.directory = NodeDirectory(network, database.get(META, DIRECTORY_KEY))
        self.store = store = Store(database, clock.stored_epoch)
        store.on_commit = self.scheduler.schedule_poll
        store.on_corrupt = lambda bundles: agent.retention.drop_bundles(bundles, "damaged", clock.get_time())
        self._bind_ports(process, exit_stack)
        self._load_state(process)
        exit_stack.callback(self._traffic.close)
        self._open_links()
        if commit_error:
            store.committer.record_failure(commit_error)

    def _bind_ports(self, process: ProcessState, exit_stack: AsyncExitStack) -> None:
        """Bind the UDP ports and create `peers`, so that a configuration error precedes loading the store."""
        network, identity, config = self.network, self._identity, self.agent.config
        context = AdapterContext(
            *(network, process.name, config, self.host, process.key_directory, self.clock, self.scheduler),
            memory_budget=MemoryBudget(get_memory_limit() // 4),
            max_block_bytes=min(config.buffer, MAX_PAYLOAD_BYTES) + _MAX_BLOCK_OVERHEAD_BYTES,
            socket_pool=process.socket_pool,
            exit_stack=exit_stack,
        )
        self.links = LinkManager(context, self.agent, lambda: self.store.is_overloaded)
        self.key_file_versions = read_key_file_versions(process.key_directory)
        self.peers = {
            number: Peer(
                network, (config.id, number), host, key, identity.boot_number, identity.highest_serials
            )
            for number, (host, key) in resolve_neighbours(
                network, process.name, process.key_directory
            ).items()
        }

    def _load_state(self, process: ProcessState) -> None:
        """Restore counters, learners and bundles, and create the components that depend on them."""
        network, agent, store, clock, database = (
            self.network,
            self.agent,
            self.store,
            self.clock,
            process.database,
        )
        record = read_record_without_rows(database) or RunRecord(agent.number)
        agent.accounting.counters = record.counters
        agent.restore_learned(record.learned or process.initial_learners)
        workload, self._recorder = Workload(agent, record), RunRecordWriter(agent, record, database)
        delivered_ids = DeliveredIdLog(agent, database, clock.stored_epoch)
        self._restore_bundles(delivered_ids, now := clock.get_time())

        incarnations = IncarnationIndex(agent.arrived_ids, database)
        self.services = NodeServices(
            *(network, agent, store, clock, self.scheduler, Transmitter(agent, store, clock)),
            decoder=BundleDecoder(self.directory, agent.number, incarnations, clock),
            reassembler=Reassembler(agent, store, delivered_ids),
            peers=self.peers,
            get_status=lambda: build_status(self.services, self.links, self.blockages, record),
            compute_round_trip=self._compute_round_trip,
        )
        self._status_reporter = StatusReporter(
            network, process.name, store, clock, self.directory, self.scheduler
        )
        self._traffic = TrafficService(self.services, workload, record, self._identity.offered_count)
        self.blockages: BlockageMonitor = BlockageMonitor(agent, self.directory)
        self._clock_monitor = ClockMonitor(clock, agent, store, delivered_ids)
        for hooks in (self._status_reporter, self.blockages, store, delivered_ids):
            agent.hooks.add(hooks)
        drop_unfinished_uploads(agent, now)
        self._sequence_lease, self._logged_drops = SEQUENCE_LEASE, Counter(record.counters.dropped)
        store.committer.participants += [
            self._clock_monitor.get_changes,
            self._get_identity_changes,
            self._recorder.get_changes,
            delivered_ids.get_changes,
            self.directory.get_changes,
            incarnations.get_changes,
        ]

    def _restore_bundles(self, delivered_ids: DeliveredIdLog, now: float) -> None:
        """Load the stored bundles into the agent, and resolve their destinations in this scenario."""
        agent, batches = self.agent, list(self.store.index.load_bundles())
        self.directory.check_numbers(chain.from_iterable(batches))
        for bundles in batches:
            is_readdressed = self.directory.readdress_bundles(bundles, self.store.index.read_bundle_header)
            for run in split_runs(bundles):
                agent.retention.add_bundles(run, now)
                if is_readdressed and run[0].destination == agent.number:
                    agent.arrived_ids.add_bundles(run)
                    delivered_ids.on_stored(run, None, now)
        # A reassembly that is complete in the store was recorded by the commit that completed it.
        agent.inbox.completed_reassemblies.clear()

    def _open_links(self) -> None:
        """Give each neighbour a link, with its own forwarding and reception procedures."""
        network, agent, decoder = self.network, self.agent, self.services.decoder
        fragmenter = Fragmenter(agent, self.store, network)
        agent.fragmentation.split_bundle = fragmenter.split_bundle
        rewriter = BundleRewriter(decoder, self.clock, agent.number)
        for peer in self.peers.values():
            shared = peer, agent, self.store, self.clock
            receiver_name = "" if network.scenario.nodes[peer.name].id else peer.name
            can_decline = network.transport_settings[peer.number, agent.number].acknowledge
            forwarder = Forwarder(*shared, rewriter, fragmenter, self.scheduler, receiver_name)
            receiver = BlockReceiver(
                *shared, decoder, self.services.reassembler, self._status_reporter, can_decline
            )
            self.links.add_neighbour(peer, forwarder, receiver)
        self.links.start_adapters()

    def _get_identity_changes(self) -> list[Change]:
        """Return the node's sequence number, traffic position and replay state, for the next commit."""
        self._identity.sequence = self.agent.admission.next_id & SEQUENCE_MASK
        self._identity.offered_count = self._traffic.offered_count
        self._identity.highest_serials = self._get_highest_serials()
        return self._identity.get_changes(self._sequence_lease)

    def _get_highest_serials(self) -> dict[str, int]:
        return dict(chain.from_iterable(peer.get_highest_serials().items() for peer in self.peers.values()))

    def _compute_round_trip(self, number: int) -> float | None:
        """Return the planned round trip to node `number` in real seconds, or None if there is no route."""
        if number == (local_number := self.agent.number):
            return 0.0
        outbound = self.agent.routes.find_routes(now := self.clock.get_time(), target=number).get(number)
        inbound = outbound and RouteSearch(self.network, number).find_routes(
            outbound.arrival, target=local_number
        ).get(local_number)
        return (inbound.arrival - now) / self.clock.speed if inbound else None

    def start(self) -> None:
        self.scheduler.start(self._poll_components)
        self.links.follow_plan(now := self.clock.get_time())
        self.agent.control.query_neighbours(now)
        self.store.committer.mark_dirty()

    def stop(self) -> None:
        """Stop all input and output at once."""
        self.scheduler.stop()
        self.links.update_readers()
        for connection in self._connections:
            connection.transport.pause_reading()

    async def close(self, should_commit: bool) -> str:
        """Close the store, after `stop`. Return the cause if uncommitted changes were lost, else ""."""
        if should_commit:
            self._recorder.queue_learned_state()
        self._sequence_lease = 0
        return await self.store.committer.close(should_commit)

    def apply_plan_update(self, plan: Plan) -> None:
        """Replace the planned contacts of the running node. Transfers and sessions continue."""
        self.agent.apply_plan_update(plan, now := self.clock.get_time())
        self.links.apply_plan_update(plan, now)
        self.scheduler.schedule_poll()

    def run_maintenance(self) -> None:
        """Check the clock and the disk, save learners, and log new drops. Call it every few seconds."""
        agent, clock = self.agent, self.clock
        self._clock_monitor.check_wall_clock(
            not any(p.outbound.get_next_window(clock.get_time()) for p in self.peers.values())
        )
        agent.admission.drop_superseded_fragments(clock.get_time())
        self.store.run_maintenance()
        for adjacency in self.links.adjacencies.values():
            adjacency.control.prune_summary()
        if (
            self._recorder.queue_learned_state()
            or self._identity.highest_serials != self._get_highest_serials()
        ):
            self.store.committer.mark_dirty()
        for reason, count in (agent.accounting.counters.dropped - self._logged_drops).items():
            log.info("dropped %d bundles: %s", count, reason)
        self._logged_drops = Counter(agent.accounting.counters.dropped)
        for warning in self.blockages.collect_warnings(clock.get_time()):
            log.warning("%s", warning)
        self.scheduler.schedule_poll()

    def _poll_components(self) -> float:
        """Run timers, applications, the commit and the links, in that order. Return the next deadline."""
        agent, links, now = self.agent, self.links, self.clock.get_time()
        links.update_readers()
        links.follow_plan(now)
        agent.handle_timers(now)
        self._traffic.process_traffic(now)
        if ECHO_SERVICE in agent.inbox.ready_services and not self.store.check_capacity(0):
            reply_to_pings(self.services, now)
        self._status_reporter.send_reports(self.services.transmitter, now)
        agent.inbox.ready_services.clear()
        for connection in list(self._connections):
            connection.process_requests(now)
        self.store.committer.flush()
        agent.control.advertise_capacity(now)
        if agent.control.outbox:
            # A summary or a receipt states that bundles are stored, so messages wait for the commit.
            messages, agent.control.outbox = agent.control.outbox, []
            self.store.committer.add_commit_callback(partial(links.queue_messages, messages))
        link_deadlines = links.send_pending_data(now)
        if agent.control.outbox or agent.inbox.ready_services or agent.buffer.has_changed:
            self.scheduler.schedule_poll()
        return self.clock.to_loop_time(min(agent.deadline, self._traffic.deadline, *link_deadlines))
