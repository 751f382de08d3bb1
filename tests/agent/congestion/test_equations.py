"""The Smart-DTN-CC paper's equations, tables and algorithms, against values derived from its text."""

import math
from collections import Counter
from random import Random

import pytest
from pytest import approx

from dtnd.agent.congestion import actions
from dtnd.agent.congestion.learning import QTable, Wolf, compute_boltzmann_probabilities, sample_action
from dtnd.agent.congestion.smart_paper import ContactMap
from dtnd.agent.congestion.states import DC, NC, PC, REWARD, C, StateMachine
from dtnd.wire.messages import Dcn, Icn
from tests.agent.manual_network import ManualNetwork

TABLE_3 = {
    C: {C: -1, NC: 1, DC: 0.5},
    NC: {C: -1, NC: 1, PC: -0.5},
    PC: {C: -1, NC: 1, PC: -0.5, DC: 0.5},
    DC: {C: -1, NC: 1, PC: -0.5, DC: 0.5},
}


def test_table_1_has_the_papers_marks_in_each_row():
    marks = Counter(action for allowed in actions.ALLOWED_ACTIONS.values() for action in allowed)
    assert [marks[getattr(actions, f"A{n}")] for n in range(1, 13)] == [2, 2, 4, 4, 2, 2, 1, 1, 1, 1, 3, 4]


def test_the_machine_makes_exactly_the_transitions_of_table_3():
    machine, random, transitions = StateMachine(0.8, 0.6), Random(1), {state: {} for state in TABLE_3}
    for _ in range(5000):
        before, occupancy = machine.state, random.uniform(0.4, 1)
        after = machine.update_state(occupancy, occupancy > 0.9)
        transitions[before][after] = REWARD[after]
    assert transitions == TABLE_3


def test_equation_13_and_the_states_that_follow_from_it():
    machine = StateMachine(0.8, 0.6)
    results = [
        (machine.update_state(b, b == 1), machine.average_occupancy) for b in (0.5, 0.7, 1, 0.8, 0.9, 0.3)
    ]
    assert [state for state, _ in results] == [NC, PC, C, DC, PC, NC]
    assert [z for _, z in results] == approx([0.4, 0.64, 0.928, 0.8256, 0.88512, 0.417024])


def test_equations_2_to_4_update_q_values():
    table = QTable({"s": "ab", "t": "cd"}, gamma=0.2)
    table.update("t", "c", 1.0, "s")
    table.update("t", "d", -1.0, "s")
    assert table.q["t"] == {"c": 0.5, "d": -0.5}
    table.update("s", "a", -0.5, "t")  # 1/2 (-0.5 + 0.2 x 0.5)
    assert table.q["s"]["a"] == approx(-0.2)
    table.update("s", "a", 1.0, "t")  # 2/3 x -0.2 + 1/3 x 1.1
    assert table.q["s"]["a"] == approx(0.7 / 3)


def test_equation_6_gives_boltzmann_probabilities():
    values = {"a": 1.0, "b": 0.0, "c": -1.0}
    assert compute_boltzmann_probabilities(values, 1.0) == approx(
        {"a": 0.66524, "b": 0.24473, "c": 0.09003}, abs=1e-5
    )
    assert compute_boltzmann_probabilities(values, 1e-9) == {"a": 1, "b": 0, "c": 0}
    assert compute_boltzmann_probabilities(values, 1e9) == approx(dict.fromkeys(values, 1 / 3))
    random = Random(1)
    assert Counter(sample_action(compute_boltzmann_probabilities(values, 1.0), random) for _ in range(4000))[
        "a"
    ] == approx(2661, rel=0.04)


def test_equations_7_to_12_update_wolf_probabilities():
    wolf = Wolf({"s": "abcde"}, gamma_min=0.1)
    rho = wolf.rho["s"].values()
    assert list(rho) == [0.2] * 5
    wolf.update("s", "a", 1.0)
    assert list(rho) == approx([0.9, 0.025, 0.025, 0.025, 0.025])
    wolf.update("s", "a", 0.5)
    assert list(rho) == approx([0.8, 0.05, 0.05, 0.05, 0.05])
    wolf.update("s", "b", 0.5)  # A tie.
    wolf.update("s", "b", -1.0)  # Equation 11 would go below zero.
    assert list(rho) == approx([0.8, 0.05, 0.05, 0.05, 0.05])


def test_equation_14_averages_the_gaps_between_contacts():
    contacts = ContactMap(0.25)
    contacts.record_contact(2, 1000)
    assert contacts.predict_next_contact() is None
    contacts.record_contact(2, 1400)
    contacts.record_contact(2, 2200)
    assert contacts.predict_next_contact() == 2200 + 0.25 * 800 + 0.75 * 400


class ScriptedNetwork:
    """Three nodes with 1000-byte buffers, which choose the no-op A12 except in `apply_action`."""

    def __init__(self, monkeypatch, **settings):
        self.action = actions.A12
        monkeypatch.setattr("dtnd.agent.congestion.smart_paper.sample_action", lambda *_: self.action)
        settings = {"smart-paper": {"largest_message": 100, **settings}}
        self.network = ManualNetwork(3, congestion="smart-paper", buffer=1000, settings=settings)
        self.node = self.network[1]

    def fill_buffer(self, lifetimes):
        for lifetime in lifetimes:
            assert self.network.create_bundle(1, 3, lifetime=lifetime)

    def apply_action(self, action, size=100):
        """Run one step with `action` at node 1, and return the lifetimes of its remaining bundles."""
        self.action, self.node.controller._previous_step = action, None
        self.node.controller.run_learning_step(size, self.network.now)
        self.action, self.node.controller._previous_step = actions.A12, None
        return [bundle.flow.lifetime for bundle in self.node.buffer]


@pytest.fixture
def scripted(monkeypatch):
    return ScriptedNetwork(monkeypatch)


TEN_LIFETIMES = [500, 200, 900, 100, 300, 400, 600, 700, 800, 1000]


def test_algorithm_1_rewards_the_last_action_with_the_state_that_follows(scripted):
    scripted.fill_buffer([999] * 3)
    assert scripted.node.controller.reward == 2
    # 1/2 x 1, then 2/3 x 0.5 + 1/3 (1 + 0.2 x 0.5)
    assert scripted.node.controller.q_values()["NC/forward"] == approx(0.7)


def test_a1_doubles_the_period_and_a10_halves_it(scripted):
    periods = []
    for action in [actions.A1] * 2 + [actions.A10] * 3:
        scripted.apply_action(action)
        periods.append(scripted.node.controller.period)
    assert periods == [2, 4, 2, 1, 1]


def test_discard_actions_drop_the_specified_bundles(scripted):
    scripted.fill_buffer(TEN_LIFETIMES)
    assert scripted.apply_action(actions.A7, size=150) == [500, 900, 300, 400, 600, 700, 800, 1000]
    assert scripted.apply_action(actions.A4) == [500, 900, 400, 600, 700, 800, 1000]
    scripted.network.now = 400.0
    assert scripted.apply_action(actions.A3) == [500, 900, 600, 700, 800, 1000]
    scripted.node.controller.contacts.record_contact(2, 50.0)
    scripted.node.controller.contacts.record_contact(2, 400.0)
    assert scripted.apply_action(actions.A6) == [900, 800, 1000]
    assert len(scripted.apply_action(actions.A5)) == 2


def test_a8_moves_just_enough_to_a_neighbour(scripted):
    scripted.fill_buffer(TEN_LIFETIMES)
    scripted.network.open_contact(1, 2)
    scripted.apply_action(actions.A8, size=250)
    assert len(scripted.network.send_block(1, 2)) == 3
    assert len(scripted.node.buffer) == 7


@pytest.mark.parametrize("fallback", [False, True])
def test_an_arrival_is_refused_if_the_action_freed_no_capacity(monkeypatch, fallback):
    scripted = ScriptedNetwork(monkeypatch, drop_oldest_fallback=fallback)
    scripted.fill_buffer(TEN_LIFETIMES)
    assert bool(scripted.network.create_bundle(1, 3)) == fallback


def test_algorithm_2_predicts_the_time_until_the_buffer_is_full(scripted):
    notifications = scripted.node.controller.notifications
    assert notifications.build_icn(False, 0.0) == Icn(math.inf)
    scripted.fill_buffer([999] * 6)
    # 400 bytes are free, and 600 arrived within the rate's 300 s averaging interval.
    assert notifications.build_icn(False, 0.0).time_for_buffer_fill == approx(200)
    assert notifications.build_icn(True, 0.0) == Icn(0)


def test_algorithms_3_to_6_block_a_sender_until_the_dcn(scripted):
    network = scripted.network
    scripted.fill_buffer(TEN_LIFETIMES)
    network.open_contact(1, 2)
    scripted.apply_action(actions.A2)
    network.exchange_messages()
    network.create_bundle(2, 3)
    assert network[2].build_transfer(1, 0.0) is None
    scripted.apply_action(actions.A9)
    assert (2, Dcn()) in scripted.node.control.outbox
    network.exchange_messages()
    assert network[2].build_transfer(1, 0.0)


def test_algorithm_4_blocks_from_the_fill_time_until_the_icn_expires(scripted):
    scripted.node.control.receive_messages(2, [Icn(50.0)], 100.0)
    notifications, neighbour = scripted.node.controller.notifications, scripted.node.neighbours[2]
    assert [notifications.is_blocked(neighbour, now) for now in (149, 150, 699, 700)] == [
        False,
        True,
        True,
        False,
    ]
