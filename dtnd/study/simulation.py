"""`dtnd.simulate`: the Python API for one run in the simulator."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dtnd.errors import UserError
from dtnd.scenario.load import load
from dtnd.scenario.network import Network
from dtnd.sim import simulator
from dtnd.study.learners import read_learners
from dtnd.study.results import Summary, summarise_run


def simulate(
    scenario: str | Path | Network,
    *,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    learners: str | Path | None = None,
) -> Summary:
    """Simulate a built-in scenario, a scenario file or a loaded `Network`, and return its `Summary`.

    `overrides` maps dotted keys to values, as in `{"defaults.router": "epidemic"}`. `learners` is the path
    of an earlier run's learners.json. Invalid input raises `dtnd.errors.UserError`.
    """
    overrides = dict(overrides or {}) | ({} if seed is None else {"seed": seed})
    if isinstance(scenario, Network) and overrides:
        raise UserError(
            "scenario is an already resolved Network, so seed and overrides cannot apply; "
            "pass them to dtnd.scenario.load.load instead"
        )
    network = scenario if isinstance(scenario, Network) else load(scenario, overrides)
    learner_states = None if learners is None else read_learners(Path(learners), network)
    return summarise_run(network, simulator.simulate(network, learner_states))
