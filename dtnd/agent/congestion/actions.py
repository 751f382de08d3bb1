"""Smart-DTN-CC's twelve actions, and the states that allow each (the paper's Table 1)."""

from dtnd.agent.congestion.states import DC, NC, PC, C

A1 = "increase-period"
A2 = "broadcast-icn"
A3 = "discard-expired"
A4 = "discard-old"
A5 = "discard-random"
A6 = "discard-before-next-contact"
A7 = "discard-oldest-until-space"
A8 = "migrate"
A9 = "broadcast-dcn"
A10 = "decrease-period"
A11 = "receive"
A12 = "forward"

ALLOWED_ACTIONS = {
    C: (A1, A2, A3, A4, A5, A6, A7, A8, A12),
    PC: (A1, A2, A3, A4, A5, A6, A11, A12),
    DC: (A3, A4, A9, A11, A12),
    NC: (A3, A4, A10, A11, A12),
}
