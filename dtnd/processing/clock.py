"""Scenario time on a host whose wall clock may be unset, wrong or stepped.

Lifetimes are measured on CLOCK_BOOTTIME, which includes suspend and never steps. With a timed plan,
scenario time follows a wall clock step and every expiry shifts by the same amount. With any other plan,
scenario time is continuous and only creation timestamps follow the step.
"""

import math
import time
from pathlib import Path
from typing import Any

from dtnd.scenario.network import Network
from dtnd.system.log import log
from dtnd.wire.bundle import DTN_EPOCH

CLOCK_KEY = b"clock"
CLOCK_TOLERANCE_S = 2.0
"""The maximum difference between two clocks that count as synchronised, in real seconds."""
_MIN_PLAUSIBLE_TIME = 1_735_689_600
"""2025-01-01 in Unix time. An earlier wall clock counts as unset."""
_MIN_STEP_S = 0.05
_MAX_UNCERTAINTY_S = 86_400.0
_MAX_START_LEAD_S = 3600.0
"""With an untimed plan, a time zero further in the future means that the wall clock is behind."""
_MAX_CONFIRMED_OFFSETS = 4
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")


class ClockSteppedBackError(Exception):
    """Scenario time must decrease, which requires restarting the node from its store."""


def is_wall_clock_set() -> bool:
    return time.time() >= _MIN_PLAUSIBLE_TIME


def _read_boot_time() -> float:
    """Return the seconds since boot, including time in suspend."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _read_boot_id() -> str:
    """Return the kernel's id for this boot, or an empty string where /proc hides it."""
    try:
        return _BOOT_ID_PATH.read_text().strip()
    except OSError:
        return ""


def _compute_wall_offset(saved: dict[str, Any], dtn_time: float, downtime_s: float, speed: float) -> float:
    """Return the saved wall clock offset plus any step since the `saved` state, in scenario seconds."""
    min_speed = min(speed, saved.get("speed", speed))
    step = dtn_time - saved["steady"] - downtime_s * min_speed - saved["behind"]
    # Round to whole seconds, the resolution of the stored ids' expiry times.
    return float(saved["behind"] + (0 if abs(step) < _MIN_STEP_S * min_speed else math.ceil(step)))


class Clock:
    """Converts between scenario time, DTN time and event loop time, and tracks wall clock steps."""

    def __init__(self, zero: float, network: Network, saved: dict[str, Any] | None) -> None:
        """`zero` is time zero in Unix time. `saved` is this node's last `export_state` result, if any."""
        self.time_zero = zero
        self.speed: float = network.scenario.speed
        has_start = network.scenario.start is not None
        self._follows_wall_clock = network.is_timed or (has_start and bool(network.scenario.traffic))
        self._boot_id = _read_boot_id()
        self.last_step_time = -math.inf
        """The scenario time of the last wall clock step that was applied."""
        self._lead_s = 0.0
        """Real seconds by which scenario time is ahead of a wall clock that stepped back."""
        self._forward_steps_s = 0.0
        """The sum of the forward steps that scenario time has followed."""
        self._neighbour_offset_s, self._is_confirmed = 0.0, False

        wall_time, boot_time = time.time(), _read_boot_time()
        dtn_time = zero - DTN_EPOCH + (wall_time - zero) * self.speed
        saved = saved or {"wall": wall_time, "behind": 0, "steady": dtn_time}
        # After a reboot only the untrusted wall clock measures the downtime, so it counts as zero.
        is_same_boot = bool(self._boot_id) and saved.get("boot_id") == self._boot_id
        downtime_s = max(0.0, boot_time - saved["boot_time"]) if is_same_boot else 0.0
        offset = _compute_wall_offset(saved, dtn_time, downtime_s, self.speed)
        has_shared_zero = self._follows_wall_clock or (has_start and wall_time > zero - _MAX_START_LEAD_S)
        self.epoch: float = zero - DTN_EPOCH
        """The DTN time (seconds since 2000) of scenario time 0. A wall clock step may change it."""
        if not has_shared_zero:
            # Permanent links open at scenario time 0, so scenario time must not be negative.
            self.epoch = min(self.epoch + offset, math.floor(dtn_time - offset) + offset)
        self.stored_epoch: float = self.epoch - offset
        """Added to scenario time, gives the time base of stored expiries, continuous across restarts."""
        self._boot_time_zero: float = boot_time - (wall_time - DTN_EPOCH - self.epoch)

        self._behind_until, self._ahead_until, self.forward_step_time = (
            stored_time - self.stored_epoch for stored_time in saved.get("marks", [-math.inf] * 3)
        )
        """Bundles created here before `forward_step_time` have a creation timestamp that is too early."""
        self._restore_confirmations(saved, is_same_boot, offset - saved["behind"])
        self._detect_step_during_downtime(saved["wall"], wall_time, downtime_s, is_same_boot)

    def _restore_confirmations(self, saved: dict[str, Any], is_same_boot: bool, step: float) -> None:
        """Restore the confirmed offsets, unless speed or time zero changed. `step` is in scenario seconds."""
        is_same_run = (saved.get("speed"), saved.get("zero")) == (self.speed, self.time_zero)
        self._confirmed_offsets: list[float] = list(saved["confirmed"]) if is_same_run else []
        """The values of `_wall_offset` at which a neighbour's clock matched this one, oldest first."""
        self._was_confirmed_in_boot: bool = is_same_boot and saved["confirmed_in_boot"]
        self._shift_confirmed_offsets(step)

    def _detect_step_during_downtime(
        self, saved_wall_time: float, wall_time: float, downtime_s: float, is_same_boot: bool
    ) -> None:
        """Record a wall clock step since the state was saved. After a reboot, only if it is backward."""
        self._is_set = saved_wall_time >= _MIN_PLAUSIBLE_TIME
        step = wall_time - saved_wall_time - downtime_s
        if wall_time < _MIN_PLAUSIBLE_TIME:
            log.warning("the clock is not set; bundles carry a bundle age block and creation time 0")
        elif step < -CLOCK_TOLERANCE_S or (is_same_boot and step > CLOCK_TOLERANCE_S):
            self._update_uncertainty(step, self.get_time())
            self._forward_steps_s = max(0.0, step) * self._is_set
        self._is_set = wall_time >= _MIN_PLAUSIBLE_TIME

    def get_time(self) -> float:
        """Return the current scenario time."""
        return (_read_boot_time() - self._boot_time_zero) * self.speed

    def to_loop_time(self, scenario_time: float) -> float:
        """Convert `scenario_time` to the event loop's time, which excludes suspend."""
        return time.monotonic() + (scenario_time - self.get_time()) / self.speed

    @property
    def _wall_offset(self) -> float:
        """The scenario seconds counted by the wall clock but not by CLOCK_BOOTTIME."""
        return self.epoch - self.stored_epoch

    def to_dtn_time_ms(self, scenario_time: float) -> int:
        """Convert `scenario_time` to DTN time, in milliseconds since 2000.

        Return 0 while the wall clock is unset or may be behind: other nodes would overestimate the age.
        """
        if not self._is_set or self.get_time() < self._behind_until:
            return 0
        return max(1, round((self.epoch + scenario_time) * 1000))

    def may_be_ahead(self, now: float) -> bool:
        """Return whether the wall clock may be ahead, so that a creation time must not expire a bundle."""
        is_disputed = not self._is_confirmed and self._neighbour_offset_s < -CLOCK_TOLERANCE_S
        return not self._is_set or now < self._ahead_until or self._lead_s >= CLOCK_TOLERANCE_S or is_disputed

    def record_neighbour_offset(self, offset_s: float) -> None:
        """Record that a neighbour's clock is `offset_s` real seconds ahead. A match confirms this clock."""
        self._neighbour_offset_s = offset_s
        if abs(offset_s) <= CLOCK_TOLERANCE_S and self._is_set and not self._is_confirmed:
            self._is_confirmed = self._was_confirmed_in_boot = True
            distinct_offsets = [
                old for old in self._confirmed_offsets if abs(old - self._wall_offset) > CLOCK_TOLERANCE_S
            ]
            self._confirmed_offsets = [*distinct_offsets, self._wall_offset][-_MAX_CONFIRMED_OFFSETS:]

    def _shift_confirmed_offsets(self, seconds: float) -> None:
        """Exclude a step of `seconds` from power-off time, if the clock was confirmed since the last boot.

        Only a step between a reboot and the next confirmation can represent power-off time.
        """
        if self._was_confirmed_in_boot:
            self._confirmed_offsets = [offset + seconds for offset in self._confirmed_offsets]

    def get_unmeasured_durations(self) -> list[float]:
        """Return the power-off time since each recent confirmation of the clock, in scenario seconds."""
        durations = (self._wall_offset - offset for offset in self._confirmed_offsets)
        return [duration for duration in durations if duration > CLOCK_TOLERANCE_S * self.speed]

    def follow_wall_clock(self, has_plan_ended: bool = False) -> int:
        """Apply any wall clock step, and return the scenario seconds to add to every expiry.

        Raise ClockSteppedBackError if scenario time must follow a backward step. That is always so if
        `has_plan_ended`: the node has no contact left at its current scenario time.
        """
        before, wall_time, after = _read_boot_time(), time.time(), _read_boot_time()
        step = wall_time - self._get_expected_wall_time(after)
        if after - before > _MIN_STEP_S / 2:
            # The process was preempted between the reads, so `step` is inaccurate.
            return 0
        self._lead_s = max(0.0, -step) if self._follows_wall_clock else 0.0
        if self._lead_s > CLOCK_TOLERANCE_S and (has_plan_ended or self._is_step_back_correct()):
            log.warning("the clock stepped by %+.0f s; remaining lifetimes are unchanged", step)
            raise ClockSteppedBackError
        if abs(step) < _MIN_STEP_S or self._lead_s:
            return 0
        expiry_shift = math.ceil(step * self.speed) if self._follows_wall_clock else 0
        if self._follows_wall_clock:
            self._boot_time_zero -= step
            self._forward_steps_s += step * self._is_set
            self.stored_epoch -= expiry_shift
            self._behind_until += expiry_shift
            self._ahead_until += expiry_shift
            self.forward_step_time += expiry_shift
        else:
            self.epoch += step
        self._shift_confirmed_offsets(expiry_shift if self._follows_wall_clock else step)
        self.last_step_time = self.get_time()
        if abs(step) > CLOCK_TOLERANCE_S:
            log.warning("the clock stepped by %+.0f s; remaining lifetimes are unchanged", step)
            self._update_uncertainty(step, self.last_step_time)
            self._is_confirmed, self._neighbour_offset_s = False, 0.0
        self._is_set = wall_time >= _MIN_PLAUSIBLE_TIME
        return expiry_shift

    def _is_step_back_correct(self) -> bool:
        """Return whether a backward step reverts forward steps or halves the offset from a neighbour."""
        reverts_steps = self._lead_s <= self._forward_steps_s + CLOCK_TOLERANCE_S
        return reverts_steps or 2 * abs(self._neighbour_offset_s + self._lead_s) < abs(
            self._neighbour_offset_s
        )

    def _update_uncertainty(self, step: float, now: float) -> None:
        """Mark the clock as possibly behind or ahead for the length of `step`, up to _MAX_UNCERTAINTY_S.

        The time before or after a step may be the wrong one. A step that reverts another cancels its effect.
        """
        seconds = min(abs(step), _MAX_UNCERTAINTY_S) * self.speed
        if step < 0:
            self._behind_until = max(self._behind_until, now + seconds)
        elif not self._is_set or now < self._behind_until:
            self._behind_until -= step * self.speed
        else:
            self._ahead_until = max(self._ahead_until, now + seconds)
            self.forward_step_time = now + 1

    def _get_expected_wall_time(self, boot_time: float) -> float:
        """Return the Unix time that the wall clock shows at `boot_time` if it has not stepped again."""
        return DTN_EPOCH + self.epoch + boot_time - self._boot_time_zero

    def export_state(self) -> dict[str, Any]:
        """Return the state to store under CLOCK_KEY. Its keys are part of the store format."""
        boot_time, scenario_times = (
            _read_boot_time(),
            (self._behind_until, self._ahead_until, self.forward_step_time),
        )
        return {
            "wall": self._get_expected_wall_time(boot_time),
            "steady": self.stored_epoch + (boot_time - self._boot_time_zero) * self.speed,
            "behind": self._wall_offset,
            "marks": [scenario_time + self.stored_epoch for scenario_time in scenario_times],
            "boot_id": self._boot_id,
            "boot_time": boot_time,
            "speed": self.speed,
            "zero": self.time_zero,
            "confirmed": self._confirmed_offsets,
            "confirmed_in_boot": self._was_confirmed_in_boot,
        }
