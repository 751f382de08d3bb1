"""Smart-DTN-CC's four states and their rewards (the paper's section 3.3 and Table 3)."""

from dtnd.agent.totals import compute_ewma

NC, PC, DC, C = "NC", "PC", "DC", "C"
"""Non-congested, prospective-congested, decrease-congested, congested."""

REWARD = {NC: 1.0, DC: 0.5, PC: -0.5, C: -1.0}
"""Table 3. Its entries depend only on the state that is entered."""

_SUBSTITUTE_STATES = {(C, PC): DC, (NC, DC): PC}
"""For the two transitions that Table 3 forbids although their conditions can arise, the state to enter."""


class StateMachine:
    def __init__(self, alpha: float, threshold: float) -> None:
        self.alpha = alpha
        self.threshold = threshold
        self.state = NC
        self.average_occupancy = 0.0
        """Z, the moving average of Equation 13."""

    def update_state(self, occupancy: float, is_full: bool) -> str:
        """Return the new state for `occupancy`, from 0 to 1. It is rising if above its moving average."""
        if is_full:
            state = C
        elif occupancy < self.threshold:
            state = NC
        elif occupancy != self.average_occupancy:
            state = PC if occupancy > self.average_occupancy else DC
        else:
            state = PC if self.state in (NC, PC) else DC
        self.average_occupancy = compute_ewma(self.alpha, occupancy, self.average_occupancy)
        self.state = _SUBSTITUTE_STATES.get((self.state, state), state)
        return self.state
