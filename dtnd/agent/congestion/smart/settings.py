"""The keys of `[defaults.settings.smart]`."""

from dtnd.scenario.model import Share, Table


class SmartSettings(Table):
    alpha: Share = 0.8
    """Weight of the newest sample in the moving average of buffer occupancy."""
    threshold: Share = 0.6
    """Buffer occupancy below which a node is non-congested."""
    learning: bool = True
    """Whether to learn link reliability or, without a plan, encounter frequency."""
    credit: bool = True
    """Whether to send only what fits the neighbour's advertised free capacity."""
    send_early: bool = True
    """Whether to use capacity that a distant neighbour has freed by the plan but not yet advertised."""
    spill: bool = True
    """Whether to use slower routes when this node or the best relay is forecast to overflow."""
    triage: bool = True
    """Whether to send first the bundles without another route, then those that leave the neighbour first."""
    purge: bool = True
    """Whether to limit a destination that has no route to half of the buffer. It drops nothing."""
    notices: bool = True
    """Whether to send Increased and Decreased Congestion Notifications (ICN and DCN)."""
    fair: bool = True
    """Whether to limit each endpoint's backlog, and reserve shares for waiting sources, urgent ones first."""
    reserve: bool = True
    """Whether to keep one bundle's space free per remaining hop. Without it, full relays can deadlock."""
    displace: bool = True
    """Whether a replica may evict replicas of higher cost."""
    hand_over: bool = True
    """Whether, under a replicating router, the primary copy passes to a neighbour more likely to deliver."""
