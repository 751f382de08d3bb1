"""Agents without a simulator: the test opens contacts and delivers blocks and control messages."""

from random import Random

import msgpack

from dtnd.agent.agent import Agent
from dtnd.agent.bundle import Bundle, Flow
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Window
from dtnd.wire.messages import State


class ManualNetwork:
    """Nodes 1 to `node_count`, with an opportunistic link between every two."""

    def __init__(self, node_count, router="epidemic", congestion="none", delay=0.0, **defaults):
        numbers = range(1, node_count + 1)
        scenario = {
            "opportunistic": True,
            "defaults": {"router": router, "congestion": congestion, **defaults},
            "nodes": {str(number): {"id": number} for number in numbers},
            "links": [{"between": [a, b]} for a in numbers for b in numbers if a < b],
        }
        network = Network(Scenario.model_validate(scenario), "manual")
        self.agents = {number: Agent(network, str(number), Random(number)) for number in numbers}
        self.window = Window(0.0, float("inf"), float("inf"), delay, 0.0)
        self.now = 0.0

    def __getitem__(self, number):
        return self.agents[number]

    def open_contact(self, a, b, should_exchange_messages=True):
        self[a].set_contact(b, self.window, self.now)
        self[b].set_contact(a, self.window, self.now)
        if should_exchange_messages:
            self.exchange_messages()

    def close_contact(self, a, b):
        self[a].set_contact(b, None, self.now)
        self[b].set_contact(a, None, self.now)

    def exchange_messages(self):
        """Run due timers and deliver messages until none is left. State bodies pass through msgpack."""
        while True:
            entries = []
            for agent in self.agents.values():
                agent.handle_timers(self.now)
                agent.control.advertise_capacity(self.now)
                entries += [(agent.number, *entry) for entry in agent.control.outbox]
                agent.control.outbox.clear()
            if not entries:
                return
            for sender, receiver, message in entries:
                if type(message) is State:
                    packed = msgpack.packb(message.body)
                    assert len(packed) <= 1300
                    message = message._replace(body=msgpack.unpackb(packed, use_list=False))
                self[receiver].control.receive_messages(sender, [message], self.now)

    def create_bundle(self, source, destination, size=100, lifetime=1000.0):
        """Create a bundle at `source` and return it, or None if admission refuses it."""
        bundles = self[source].admission.create_bundles(
            Flow(source, destination, 1, lifetime), [size], self.now, self.now
        )
        return bundles[0] if bundles else None

    def send_block(self, a, b):
        """Send one block from `a` to `b` and acknowledge it. Return the copies that `b` received."""
        transfer = self[a].build_transfer(b, self.now)
        if transfer is None:
            return []
        copies = [
            Bundle(bundle.id, bundle.size, bundle.expires, bundle.flow, note)
            for bundle, note in zip(transfer.bundles, transfer.notes, strict=True)
        ]
        self[a].transfers.acknowledge_transfer(
            transfer, self[b].admission.receive_bundles(a, copies, self.now), self.now
        )
        self.exchange_messages()
        return copies

    def run_contact(self, a, b):
        """Open a contact, send one block from `a` to `b`, and close it. Return the copies received."""
        self.open_contact(a, b)
        copies = self.send_block(a, b)
        self.close_contact(a, b)
        return copies
