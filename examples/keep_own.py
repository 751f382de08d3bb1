"""A congestion controller: a full buffer drops replicas, and never a primary copy."""

from dtnd.agent.congestion.controller import Controller


class KeepOwn(Controller):
    def admit(self, bundle, now):
        replicas = (stored for stored in self.node.droppable() if stored.note.spare)
        return self.node.make_room(bundle.size, replicas, "replica", now)
