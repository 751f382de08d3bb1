"""Running totals and averages."""

from typing import TypeVar

Key = TypeVar("Key")


def add_to_total(totals: dict[Key, int], key: Key, amount: int) -> None:
    """Add `amount` to `totals[key]`. Remove a total of zero, so that `totals` keeps no stale keys."""
    if total := totals.get(key, 0) + amount:
        totals[key] = total
    else:
        totals.pop(key, None)


def compute_ewma(weight: float, value: float, estimate: float) -> float:
    """Return the moving average `estimate` updated with `value` (Smart-DTN-CC, Equations 13 and 14)."""
    return weight * value + (1 - weight) * estimate
