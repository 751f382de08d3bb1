"""The default congestion controller. docs/algorithms.md explains its rules."""

from dtnd.agent.congestion.smart.controller import Smart

__all__ = ["Smart"]
