"""No congestion control: a full buffer drops the earliest received bundles. A lossy baseline."""

from dtnd.agent.bundle import Bundle
from dtnd.agent.congestion.controller import Controller


class DropFirstReceived(Controller):
    def admit(self, bundle: Bundle, now: float) -> bool:
        return self.node.make_room(bundle.size, self.node.droppable(), "buffer-full", now)
