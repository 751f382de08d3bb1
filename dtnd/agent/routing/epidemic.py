"""Epidemic routing: every neighbour gets a replica of every bundle that it lacks."""

from dtnd.agent.bundle import Bundle, Neighbour
from dtnd.agent.routing.router import Router


class Epidemic(Router):
    replicates = True

    def forwards(self, bundle: Bundle, neighbour: Neighbour, now: float) -> bool:
        return True
