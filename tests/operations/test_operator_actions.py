"""Seeded random sequences of operator actions on real daemons lose, repeat and misdeliver no bundle.

Every accepted bundle is delivered once to the right node, is still stored, or has expired. A final repair
shows that it was stored: it must then be delivered. A failing test prints its actions. To run other seeds:

    OPERATOR_SEEDS=100-199 .venv/bin/pytest -m slow tests/operations/test_operator_actions.py
"""

import json
import os
import random
import time

import pytest

from tests.operations.delivery_model import AcceptedBundle, DeliveryModel
from tests.operations.operated_network import HUB_BUFFER_BYTES, SPEEDS, OperatedNetwork
from tests.support import run_cli

HOUR, DAY = 3600, 86_400
SERVICES = 1, "inbox"
CLOCK_POLL_S = 2.2
"""A daemon has noticed a clock step by then."""
DELIVERY_TIMEOUT_S = 30


class Operator:
    """Each action returns False if it does not apply in the present state."""

    def __init__(self, cluster, seed):
        self.cluster, self.random, self.model = cluster, random.Random(seed), DeliveryModel()
        self.network = OperatedNetwork(cluster, has_ids=seed % 2 == 0, has_timed_plan=seed % 3 != 0)

    def perform_random_action(self):
        weights = {
            self.send_bundles: 16,
            self.receive_bundles: 2,
            self.stop_node: 2,
            self.restart_node: 2,
            self.add_node: 1.5,
            self.remove_node: 1,
            self.rename_node: 1.5,
            self.extend_plan: 0.7,
            self.change_speed: 1,
            self.back_up_node: 1.5,
            self.restore_node: 2,
            self.step_clock: 3,
        }
        while self.random.choices(list(weights), list(weights.values()))[0]() is False:
            pass
        for name, process in self.cluster.processes.items():
            assert process.poll() is None and "Traceback" not in self.cluster.read_log(name), (
                self.cluster.read_log(name)
            )

    def choose_node(self, candidates):
        return self.random.choice(candidates) if candidates else None

    def send_bundles(self):
        network, choose = self.network, self.random.choice
        if not (source := self.choose_node(network.get_running_nodes())):
            return False
        destination = choose([node for node in network.members if node is not source])
        endpoint = choose([f"ipn:{destination.number}.1", f"dtn://{destination.name}/inbox"])
        lifetime = choose([2, HOUR, 7 * DAY, 7 * DAY])
        sizes = choose([[100], [100] * 4, [100] * 4, [50_000] * 2, [3_000_000], [5_000_000]])
        if network.hub in (source, destination):
            sizes = [min(size, HUB_BUFFER_BYTES // 4) for size in sizes]
        print(f"send {sizes} from {source.name} to {endpoint} with lifetime {lifetime}")
        payloads, sent_at = [self.random.randbytes(size) for size in sizes], time.monotonic()
        path, speed = network.get_path(source, destination), max(node.speed for node in network.members)
        for pair in self.cluster.offer_payloads(source.name, endpoint, payloads, lifetime=lifetime).items():
            self.model.add_bundle(AcceptedBundle(*pair, path, lifetime, speed, sent_at))
        return True

    def receive_bundles(self, node=None):
        if not node:
            if not (node := self.choose_node(self.network.get_running_nodes())):
                return False
            print(f"receive at {node.name}")
        for pair in self.cluster.receive_until(node.name, SERVICES, lambda _: False, timeout=0.15):
            self.model.check_delivery(node, *pair)
        return True

    def stop_node(self, node=None):
        if not (node := node or self.choose_node(self.network.get_running_nodes())):
            return False
        stop_daemon = self.random.choice([self.cluster.stop_node, self.cluster.kill_node])
        if self.network.is_running(node):
            print(f"{stop_daemon.__name__} {node.name}")
            stop_daemon(node.name)
        return True

    def start_node(self, node, speed=None):
        if self.random.random() < 0.5:
            print(f"reboot the host of {node.name}")
            self.cluster.simulate_reboot(node.name)
        print(f"start {node.name} at speed {speed or node.speed}")
        self.network.start_node(node, speed)
        self.model.record_speed(node.speed)

    def restart_node(self):
        stopped_nodes = [node for node in self.network.members if not self.network.is_running(node)]
        node = self.choose_node(stopped_nodes or self.network.members)
        self.stop_node(node)
        self.start_node(node)

    def add_node(self):
        network = self.network
        if not (node := self.choose_node(network.non_members)):
            return False
        index = self.random.choice([self.random.randrange(len(network.members)), len(network.members)])
        print(f"add {node.name} at index {index}")
        node.speed = network.hub.speed
        network.set_members([*network.members[:index], node, *network.members[index:]])
        self.model.record_speed(node.speed)
        # With implicit ids, dtnd may reuse a removed node's number if no bundle is misdelivered by that.
        for other in [other for other in network.non_members if other is not node]:
            if node.number and other.number == node.number:
                network.non_members.remove(other)
                self.model.record_decommissioning(other)
        return True

    def remove_node(self):
        network = self.network
        if len(network.members) <= 2:
            return False
        node = self.choose_node([node for node in network.members if node is not network.hub])
        print(f"remove {node.name}")
        network.set_members([member for member in network.members if member is not node])
        return True

    def rename_node(self):
        node = self.choose_node(self.network.members)
        old_name = node.name
        new_name = f"new-{old_name}" if old_name == node.original_name else node.original_name
        print(f"rename {old_name} to {new_name}")
        self.network.rename_node(node, new_name)
        self.network.apply_change(lambda: self.network.rename_node(node, old_name))

    def extend_plan(self):
        network = self.network
        if not (
            node := self.choose_node([node for node in network.members if node in network.unplanned_nodes])
        ):
            return False
        print(f"extend the plan for {node.name}")
        network.unplanned_nodes.remove(node)
        network.apply_change()
        return True

    def change_speed(self):
        """A node that keeps another speed has a wrong scenario time, so no other clock may be wrong."""
        network = self.network
        if not network.time_zero or any(node.clock_offset for node in network.get_all_nodes()):
            return False
        speed = next(speed for speed in SPEEDS if speed != network.hub.speed)
        for node in network.members:
            self.stop_node(node)
        for node in network.members:
            self.start_node(node, speed)
        return True

    def back_up_node(self):
        network = self.network
        node = self.choose_node(network.members)
        print(f"back up {node.name}")
        network.stop_node(node)
        # The hub is queried last, so that a bundle which moves to it meanwhile is seen.
        running_nodes = sorted(network.get_running_nodes(), key=lambda other: other is network.hub)
        empty_nodes = {other for other in running_nodes if not self.cluster.count_stored_bundles(other.name)}
        self.cluster.create_backup(node.name)
        self.model.record_backup(node, empty_nodes)
        node.has_backup = True
        self.start_node(node)

    def count_entered_bundles(self, node):
        counters = json.loads(
            run_cli("record", "--state", self.cluster.get_state_directory(node.name)).stdout
        )["books"]
        return counters["created"] + counters["received"]

    def restore_node(self):
        if not (node := self.choose_node([node for node in self.network.members if node.has_backup])):
            return False
        self.stop_node(node)
        print(f"restore {node.name}")
        entry_count = self.count_entered_bundles(node)
        self.cluster.restore_backup(node.name)
        self.model.record_restore(node, entry_count - self.count_entered_bundles(node))
        self.start_node(node)
        return True

    def step_clock(self):
        """At most one clock is wrong at a time: the next step corrects it, or changes its offset."""
        network = self.network
        if len({node.speed for node in network.members}) > 1:
            return False
        offsets = [2 * HOUR, -2 * HOUR, 30 * DAY, -30 * DAY, 60 - time.time()]
        if node := next((node for node in network.get_all_nodes() if node.clock_offset), None):
            offsets += [0] * len(offsets)
        node = node or self.choose_node(network.members)
        offset, mode = self.random.choice(offsets), self.random.choice(["stopped", "running", "noticed"])
        restarts = mode == "stopped" and network.is_running(node)
        if restarts:
            self.stop_node(node)
        print(f"set the clock offset of {node.name} to {offset:.0f} ({mode})")
        network.set_clock_offset(node, offset)
        if restarts:
            self.start_node(node)
        elif mode == "noticed" and network.is_running(node):
            time.sleep(CLOCK_POLL_S)
        return True

    def repair_and_verify(self):
        print("repair")
        self.network.repair_network()
        nodes, deadline = self.network.members, time.monotonic() + DELIVERY_TIMEOUT_S
        while True:
            is_last_round = not self.model.list_due_bundles() or time.monotonic() > deadline
            # One more round after the last due bundle finds duplicates.
            for node in nodes:
                self.receive_bundles(node)
            if is_last_round:
                break
        for node in nodes:
            status = self.cluster.fetch_status(node.name)
            print(node.name, status["buffer"], status["books"])
        assert not self.model.list_due_bundles()


def parse_seeds(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


@pytest.mark.parametrize(
    ("seed", "action_count"),
    [(1, 24)]
    + [
        pytest.param(seed, 40, marks=pytest.mark.slow)
        for seed in parse_seeds(os.environ.get("OPERATOR_SEEDS", "2-5"))
    ],
)
def test_operator_actions_lose_no_bundle(cluster, seed, action_count):
    operator = Operator(cluster, seed)
    for _ in range(action_count):
        operator.perform_random_action()
    operator.repair_and_verify()
    assert operator.model.bundles
