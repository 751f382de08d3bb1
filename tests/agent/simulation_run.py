"""Small scenarios in virtual time, with a log of their deliveries."""

from dtnd.agent.algorithm import Hooks
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.sim.simulator import Simulator
from dtnd.study.results import summarise_run


def build_link(ends, *contacts, rate="8 Mbit/s", **keys):
    """Return a link table. `ends` has one letter for each node. Without `contacts` it is always up."""
    return {"between": list(ends), "rate": rate, **keys} | ({"contacts": list(contacts)} if contacts else {})


def build_traffic(ends, count=1, size=1000, start=0, lifetime=100_000, interval=0, **keys):
    times = {"start": start, "interval": interval, "lifetime": lifetime}
    return {"from": ends[0], "to": ends[1], "count": count, "size": size, **times, **keys}


def build_network(links, traffic, duration=10_000, buffers=None, defaults=None, **keys):
    names = sorted({name for link in links for name in link.get("between") or (link["from"], link["to"])})
    nodes = {name: {"buffer": buffers[name]} if name in (buffers or ()) else {} for name in names}
    tables = {"defaults": defaults or {}, "nodes": nodes, "links": links, "traffic": traffic}
    return Network(Scenario.model_validate({"duration": duration, **tables, **keys}), "test")


def build_smart_defaults(**settings):
    return {"settings": {"smart": settings}}


class _DeliveryLog(Hooks):
    def __init__(self, agent, run):
        self.agent, self.run = agent, run

    def on_stored(self, bundles, sender, now):
        names = self.agent.network.names
        for bundle in bundles:
            if bundle.destination == self.agent.number:
                self.run.delivery_paths.append(
                    "".join(names[n] for n in (*bundle.note.path, bundle.destination))
                )
                self.run.delivery_times.append(now)
                self.run.delivered_bundles.append(bundle)


class SimulationRun:
    """A completed run of `build_network(...)`. `prepare(run)` is called before it starts.

    `delivery_paths`, `delivery_times` and `delivered_bundles` have an entry for each delivery, in order.
    """

    def __init__(self, *arguments, prepare=None, learned=None, **keys):
        self.network = build_network(*arguments, **keys)
        self.simulator = Simulator(self.network, learned)
        self.agents = {
            self.network.names[number]: node.agent for number, node in self.simulator.nodes.items()
        }
        self.delivery_paths, self.delivery_times, self.delivered_bundles = [], [], []
        for agent in self.agents.values():
            agent.hooks.add(_DeliveryLog(agent, self))
        if prepare:
            prepare(self)
        self.summary = summarise_run(self.network, self.simulator.run())
        assert self.summary.balanced
