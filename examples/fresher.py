"""A router: a neighbour gets a replica if it has met the destination more recently than this node."""

from dtnd.agent.routing.router import Router
from dtnd.scenario.model import Seconds, Table


class Fresher(Router):
    class Settings(Table):
        lead: Seconds = 0.0
        """How much more recent the neighbour's last contact with the destination must be."""

    replicates = True

    def setup(self):
        self.contact_times = {}  # node number -> start of the last contact with it
        self.reported_times = {}  # neighbour's number -> its own `contact_times`

    def on_contact(self, neighbour, now):
        self.contact_times[neighbour.number] = now

    def on_greeting(self, neighbour, now):
        latest = sorted(self.contact_times.items(), key=lambda item: item[1])[-80:]  # fits one message
        self.tell(neighbour, latest)

    def on_state(self, neighbour, body, now):
        self.reported_times[neighbour.number] = dict(body)
        self.reconsider(neighbour)

    def forwards(self, bundle, neighbour, now):
        reported_time = self.reported_times.get(neighbour.number, {}).get(bundle.destination, -1e18)
        return reported_time > self.contact_times.get(bundle.destination, -1e18) + self.settings.lead
