"""Q-learning, with Boltzmann and WoLF action selection (Smart-DTN-CC, sections 3.1 and 3.2)."""

import math
from collections.abc import Mapping, Sequence
from random import Random


class QTable:
    """Q-values and visit counts, by state and action. `gamma` is the discount factor."""

    def __init__(self, actions: Mapping[str, Sequence[str]], gamma: float) -> None:
        self.gamma = gamma
        self.q = {state: dict.fromkeys(allowed, 0.0) for state, allowed in actions.items()}
        self.visit_counts = {state: dict.fromkeys(allowed, 0) for state, allowed in actions.items()}

    def update(self, state: str, action: str, reward: float, next_state: str) -> None:
        """Apply Equation 2 to `action`, which led from `state` to `next_state`."""
        self.visit_counts[state][action] += 1
        eta = 1 / (1 + self.visit_counts[state][action])  # Equation 3
        next_value = max(self.q[next_state].values())  # Equation 4
        self.q[state][action] = (1 - eta) * self.q[state][action] + eta * (reward + self.gamma * next_value)


def compute_boltzmann_probabilities(values: Mapping[str, float], temperature: float) -> dict[str, float]:
    """Return each action's probability, from the Q-values in `values` (Equation 6)."""
    max_value = max(values.values())
    weights = {action: math.exp((value - max_value) / temperature) for action, value in values.items()}
    total_weight = sum(weights.values())
    return {action: weight / total_weight for action, weight in weights.items()}


def sample_action(probabilities: Mapping[str, float], random: Random) -> str:
    return random.choices(list(probabilities), list(probabilities.values()))[0]


class Wolf:
    """The paper's Win or Learn Fast: one distribution `rho` per state, initially uniform (Equation 7)."""

    def __init__(self, actions: Mapping[str, Sequence[str]], gamma_min: float) -> None:
        self.gamma_min = gamma_min
        self.rho = {state: dict.fromkeys(allowed, 1 / len(allowed)) for state, allowed in actions.items()}
        self._last_reward = 0.0

    def update(self, state: str, action: str, reward: float) -> None:
        """Raise the probability of `action` if `reward` exceeds the previous reward; lower it if less."""
        rho = self.rho[state]
        others = [other for other in rho if other != action]
        if reward > self._last_reward:
            gamma_max = (1 - self.gamma_min) - rho[action]  # Equation 10
            rho[action] += gamma_max  # Equation 8
            rho.update(dict.fromkeys(others, (1 - rho[action]) / len(others)))  # Equation 9
        elif reward < self._last_reward and rho[action] > self.gamma_min:
            rho[action] -= self.gamma_min  # Equation 11
            rho.update({other: rho[other] + self.gamma_min / len(others) for other in others})  # Equation 12
        self._last_reward = reward
