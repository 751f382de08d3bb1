"""The `netns` backend: a network namespace per node, which contains its daemon and its `dtnd shaper`."""

from contextlib import closing

from dtnd.cla.tcpcl.tcp_options import check_algorithms
from dtnd.errors import UserError
from dtnd.system.linux import NET_ADMIN, NET_RAW, SYS_ADMIN, has_capabilities
from dtnd.testbed.lan import MAX_HOSTS, Lan
from dtnd.testbed.places._processes import ProcessBackend, estimate_startup_seconds


class NetnsBackend(ProcessBackend):
    def prepare(self) -> None:
        network = self.network
        network.check_tcp_links(network.tcp_pairs)
        if not has_capabilities(SYS_ADMIN, NET_ADMIN, NET_RAW):
            raise UserError("--on netns needs root; use sudo (or a privileged container), or use --on local")
        if (node_count := len(network.nodes)) > MAX_HOSTS:
            raise network.build_config_error(
                "nodes", f"netns runs {MAX_HOSTS} at most, not {node_count}; use 'dtnd sim'"
            )
        check_algorithms(network, network.tcp_pairs)
        self._lan = lan = self._cleanup.enter_context(closing(Lan()))
        lan.create_hosts(
            {
                network.names[number]: [network.names[peer] for peer in peers]
                for number, peers in network.neighbours.items()
            }
        )
        self.folder.write_scenario(
            {name: {"address": address, "listen": address} for name, address in lan.addresses.items()}
        )

    def launch_seconds(self) -> float:
        return estimate_startup_seconds(2 * len(self.network.nodes))

    def launch(self, start: float) -> None:
        # A node may be ready before its shaper, because it sends nothing before time zero.
        for name, host in self._lan.hosts.items():
            arguments = ["dtnd", "shaper", str(self.folder.scenario), name, "--start", repr(start)]
            self.start_shaper(
                f"the shaper of {name}", [*arguments, "--metrics-port", "0", "--report"], host.enter_namespace
            )
            self.start_node(name, start, host.enter_namespace)


PLACE = NetnsBackend
