"""The clock across restarts, reboots and steps, and the expiry of bundles that cross a link."""

from datetime import UTC, datetime

import pytest

from dtnd.processing import clock as clock_module
from dtnd.processing.clock import Clock, ClockSteppedBackError
from dtnd.processing.expiry import BlockArrival
from dtnd.wire.packing import pack, unpack
from tests.agent.simulation_run import build_link, build_network

HOUR_S, DAY_S = 3600, 86_400
TIME_ZERO = 1_800_000_000


class FakeHost:
    """Replaces the `time` module and the boot id in `dtnd.processing.clock`."""

    CLOCK_BOOTTIME = 7

    def __init__(self):
        self.true_time, self.wall_error, self.boot_time, self.boot_id = TIME_ZERO + HOUR_S, 0, 50.0, "first"

    def time(self):
        return self.true_time + self.wall_error

    def clock_gettime(self, _):
        return self.boot_time

    def advance_time(self, seconds):
        self.true_time += seconds
        self.boot_time += seconds

    def reboot_after(self, seconds):
        self.true_time += seconds
        self.boot_time, self.boot_id = 5.0, self.boot_id + "+"


@pytest.fixture
def host(monkeypatch):
    fake = FakeHost()
    monkeypatch.setattr(clock_module, "time", fake)
    monkeypatch.setattr(clock_module, "_read_boot_id", lambda: fake.boot_id)
    return fake


def start_clock(previous_state=None, is_timed=True, speed=1):
    contacts = [[0, 90 * DAY_S]] if is_timed else []
    return Clock(
        TIME_ZERO, build_network([build_link("ab", *contacts)], [], speed=speed), unpack(pack(previous_state))
    )


def read_stored_time(clock):
    return clock.stored_epoch + clock.get_time()


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("wall_error", [0, 30 * DAY_S, -30 * DAY_S, -TIME_ZERO])
@pytest.mark.parametrize("should_reboot", [False, True])
def test_only_measured_time_ages_stored_bundles(host, is_timed, wall_error, should_reboot):
    clock = start_clock(is_timed=is_timed)
    state, stored_time = clock.export_state(), read_stored_time(clock)
    (host.reboot_after if should_reboot else host.advance_time)(HOUR_S)
    host.wall_error = wall_error
    elapsed = read_stored_time(start_clock(state, is_timed)) - stored_time
    assert elapsed == pytest.approx(0 if should_reboot else HOUR_S, abs=1)


@pytest.mark.parametrize(("old_speed", "new_speed"), [(1, 240), (240, 1), (240, 240)])
def test_downtime_counts_at_the_lower_speed(host, old_speed, new_speed):
    clock = start_clock(speed=old_speed)
    state, stored_time = clock.export_state(), read_stored_time(clock)
    host.advance_time(10)
    elapsed = read_stored_time(start_clock(state, speed=new_speed)) - stored_time
    assert elapsed == pytest.approx(10 * min(old_speed, new_speed), abs=1)


@pytest.mark.parametrize("evidence", ["earlier step", "neighbour", None])
def test_timed_plan_follows_backward_step_only_if_corroborated(host, evidence):
    host.wall_error = 0 if evidence == "earlier step" else DAY_S
    clock = start_clock()
    host.wall_error = DAY_S
    assert clock.follow_wall_clock() == (DAY_S if evidence == "earlier step" else 0)
    if evidence == "neighbour":
        clock.record_neighbour_offset(-DAY_S)
    host.wall_error = 0
    if evidence:
        with pytest.raises(ClockSteppedBackError):
            clock.follow_wall_clock()
        restarted = start_clock(clock.export_state())
        assert (restarted.get_time(), read_stored_time(restarted)) == (HOUR_S, read_stored_time(clock))
    else:
        assert (clock.follow_wall_clock(), clock.get_time()) == (0, HOUR_S + DAY_S)


def test_ended_timed_plan_follows_backward_step(host):
    clock = start_clock()
    host.wall_error = -600
    with pytest.raises(ClockSteppedBackError):
        clock.follow_wall_clock(has_plan_ended=True)


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("should_restart", [False, True])
def test_step_without_reboot_is_not_counted_as_power_off_time(host, is_timed, should_restart):
    clock = start_clock(is_timed=is_timed)
    clock.record_neighbour_offset(0)
    state, host.wall_error = clock.export_state(), 30 * DAY_S
    clock = start_clock(state, is_timed) if should_restart else clock
    clock.follow_wall_clock()
    clock.record_neighbour_offset(0)
    assert clock.get_unmeasured_durations() == []


def test_untimed_scenario_time_is_not_negative_with_unset_clock(host):
    host.wall_error = -TIME_ZERO
    untimed_network = build_network([build_link("ab")], [], start=datetime.fromtimestamp(TIME_ZERO, UTC))
    assert Clock(TIME_ZERO, untimed_network, None).get_time() >= 0


def compute_remaining_lifetime(clock, creation_time_ms, remaining_s, sender_report=None):
    arrival = BlockArrival(clock, clock.get_time(), 240)
    if sender_report:
        arrival.add_unmeasured_durations(*sender_report)
    return arrival.compute_expiry(creation_time_ms, 7 * DAY_S, remaining_s).time - clock.get_time()


@pytest.mark.parametrize(
    "wall_error", [0, 1.5, -1.5, 60, -600, 6 * DAY_S, 30 * DAY_S, -30 * DAY_S, -TIME_ZERO]
)
def test_receiver_clock_error_does_not_change_reported_lifetime(host, wall_error):
    creation_time_ms = start_clock().to_dtn_time_ms(HOUR_S - DAY_S - 240)
    host.wall_error = wall_error
    remaining_s = compute_remaining_lifetime(start_clock(), creation_time_ms, 6 * DAY_S)
    assert remaining_s == pytest.approx(6 * DAY_S - 240, abs=2)


@pytest.mark.parametrize(
    ("is_confirmed", "sender_error", "receiver_error", "should_count"),
    [(True, 0, 0, True), (False, 0, 0, False), (True, DAY_S, 0, False), (True, 0, DAY_S, False)],
)
def test_power_off_time_counts_only_if_neighbours_confirm_the_clock_before_and_after(
    host, is_confirmed, sender_error, receiver_error, should_count
):
    sender = start_clock()
    creation_time_ms = sender.to_dtn_time_ms(sender.get_time())
    if is_confirmed:
        sender.record_neighbour_offset(0.01)
    state = sender.export_state()
    host.reboot_after(2 * DAY_S)
    host.wall_error = sender_error
    sender = start_clock(state)
    report = sender.epoch + sender.get_time(), sender.get_unmeasured_durations()
    host.advance_time(240)
    host.wall_error = receiver_error
    remaining_s = compute_remaining_lifetime(start_clock(), creation_time_ms, 7 * DAY_S, report)
    assert remaining_s == pytest.approx((5 if should_count else 7) * DAY_S - 240, abs=1)


@pytest.mark.parametrize(
    ("neighbour_offsets", "is_live"), [([], False), ([-30 * DAY_S], True), ([0, -DAY_S], False)]
)
def test_bundle_without_age_expires_by_creation_time_unless_neighbour_clocks_differ(
    host, neighbour_offsets, is_live
):
    clock = start_clock()
    for offset in neighbour_offsets:
        clock.record_neighbour_offset(offset)
    assert (compute_remaining_lifetime(clock, clock.to_dtn_time_ms(-30 * DAY_S), None) > 0) == is_live
