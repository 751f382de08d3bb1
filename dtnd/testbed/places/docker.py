"""The `docker` backend: per node, a shaper container that owns a network namespace, and a node container."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from signal import SIGCONT, SIGSTOP, SIGTERM, Signals
from typing import Any

from docker.errors import APIError, ImageNotFound
from docker.models.containers import Container
from docker.types import Mount

from dtnd.errors import UserError
from dtnd.scenario.network import Network
from dtnd.testbed.deploy import engine
from dtnd.testbed.deploy.roles import check_containers, get_host_name, is_dtnd_node
from dtnd.testbed.places import Place, read_report_files
from dtnd.testbed.places._processes import STOP_TIMEOUT_S, estimate_startup_seconds, extract_exit_cause
from dtnd.testbed.run_directory import RunDirectory

_CHECK_INTERVAL_S = 1.0
_THIRD_PARTY_STARTUP_S = 3.0
_THIRD_PARTY_STOP_TIMEOUT_S = 5
_SCENARIO_PATH, _LEARNERS_PATH = "/testbed/scenario.toml", "/testbed/learners.json"
_SIGNAL_STATUS_BASE = 128
"""A container that a signal terminates exits with this status plus the signal's number."""


def _build_bind_mount(source: Path, target: str, read_only: bool = False) -> Mount:
    return Mount(target, str(source), type="bind", read_only=read_only)


def _build_exit_error(label: str, container: Container) -> UserError:
    status = container.wait()["StatusCode"]
    log = container.logs(tail=50).decode(errors="replace")
    return UserError(f"{label} exited with status {status}: {extract_exit_cause(log)}")


class DockerBackend(Place):
    """Starts dtnd's containers in `prepare`, which is slow. They wait for a file with time zero."""

    def __init__(self, network: Network, directory: RunDirectory) -> None:
        super().__init__(network, directory)
        self._cleanup = ExitStack()
        self._shared_directory, self._report_directory = directory.path / "shared", directory.path / "reports"
        self._shapers: dict[str, Container] = {}
        self._nodes: dict[str, Container] = {}
        self._third_party_nodes = [name for name, node in network.nodes.items() if not is_dtnd_node(node)]
        self._unstarted_nodes = self._third_party_nodes
        """The third-party nodes, until every link is shaped."""
        self._labels = {engine.LABEL: str(directory.path)}
        self._exit_signals: dict[str, Signals] = {}
        """For each node that a fault or `stop` has terminated, the signal."""
        self._next_check_at = 0.0

    def prepare(self) -> None:
        check_containers(self.network, engine.MAX_NODES)
        self._client = client = engine.connect()
        self._cleanup.callback(client.close)
        self._cleanup.callback(os.close, engine.lock_directory(str(self.folder.path)))
        engine.remove_abandoned_runs(client)
        self._image = engine.build_image(client, self.network)
        for name in self._third_party_nodes:
            self._fetch_image(name)
        self._start_cleanup_process()
        # The run directory's mode excludes other users of the host. In a container, any user may need these.
        for path, mode in ((self._shared_directory, 0o755), (self._report_directory, 0o777)):
            path.mkdir()
            path.chmod(mode)
        with engine.translate_api_errors("set up the run"):
            is_rootless = "name=rootless" in client.info().get("SecurityOptions", ())
            self._user = "0:0" if is_rootless else f"{os.geteuid()}:{os.getegid()}"
            self._lan = client.networks.create(self.folder.path.name, internal=True, labels=self._labels)
            engine.run_in_parallel(self._create_node_containers, self.network.nodes)
        addresses = {
            name: shaper.attrs["NetworkSettings"]["Networks"][self._lan.name]["IPAddress"]
            for name, shaper in self._shapers.items()
        }
        self.folder.write_scenario(
            {name: {"address": address, "listen": address} for name, address in addresses.items()}
        )
        for path in (self.folder.scenario, self.folder.learners):
            shutil.copyfile(path, self._shared_directory / path.name).chmod(0o644)

    def _fetch_image(self, name: str) -> None:
        """Pull the image of the third-party node `name`, unless Docker has it."""
        image = self.network.nodes[name].image or ""
        try:
            try:
                self._client.images.get(image)
            except ImageNotFound:
                self._client.images.pull(image)
        except APIError as error:
            cause = (
                f"Docker has no '{image}' and cannot pull it ({error.explanation}); build or pull it first"
            )
            raise self.network.build_config_error(f"nodes.{name}.image", cause) from None

    def _start_cleanup_process(self) -> None:
        """Start a process that removes the containers when the runner exits, even by SIGKILL."""
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", engine.__name__, str(self.folder.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[self.folder.lease],
            start_new_session=True,
        )
        self._cleanup.callback(process.communicate)

    def _create_container(
        self, image: str, command: list[str] | None, *extra_mounts: Mount, **options: Any
    ) -> Container:
        mounts = [_build_bind_mount(self._shared_directory, "/testbed", read_only=True), *extra_mounts]
        return self._client.containers.create(
            image, command, mounts=mounts, labels=self._labels, init=True, **options
        )

    def _create_node_containers(self, name: str) -> None:
        """Create the shaper and node containers of `name`, and start those that run dtnd."""
        node, host = self.network.nodes[name], get_host_name(self.network, name)
        hardening = {"cap_drop": ["ALL"], "security_opt": ["no-new-privileges"], "read_only": True}
        wrapper = ["container", "wait-for-start", "dtnd"]
        shaper_options = "--metrics-port", "0", "--report", f"/reports/{node.id}.json"
        self._shapers[name] = shaper = self._create_container(
            self._image,
            [*wrapper, "shaper", _SCENARIO_PATH, name, *shaper_options],
            _build_bind_mount(self._report_directory, "/reports"),
            name=f"{self._lan.name}-shaper-{host}",
            hostname=host,
            network=self._lan.name,
            networking_config={self._lan.name: self._client.api.create_endpoint_config(aliases=[host])},
            user="0",
            working_dir="/",
            cap_add=["NET_ADMIN", "NET_RAW", "SYS_NICE"],
            devices=["/dev/net/tun"],
            cpu_shares=9500,  # The CPU weight of nice -10, which a shaper has outside a container.
            **hardening,
        )
        shaper.start()
        shaper.reload()
        options: dict[str, Any] = {
            "name": f"{self._lan.name}-{host}",
            "network_mode": f"container:{shaper.id}",
        }
        if node.image:
            # A volume, because files that another user writes in the run directory could not be removed.
            self._nodes[name] = self._create_container(
                node.image, node.command, Mount("/state", None), cap_drop=["NET_RAW"], **options
            )
        else:
            command = [
                *(*wrapper, "node", _SCENARIO_PATH, name),
                *("--state", "/state", "--learners", _LEARNERS_PATH),
            ]
            mounts = [_build_bind_mount(self.folder.state(name), "/state")]
            if capture_path := self.folder.captures.get(name):
                capture_path.touch(0o600)
                mounts.append(_build_bind_mount(capture_path, "/capture.pcap"))
                command += ["--capture", "/capture.pcap"]
            self._nodes[name] = self._create_container(
                self._image, command, *mounts, user=self._user, **hardening, **options
            )
            self._nodes[name].start()

    def launch_seconds(self) -> float:
        dtnd_startup_s = estimate_startup_seconds(2 * len(self.network.nodes))
        return 1.5 * dtnd_startup_s + _THIRD_PARTY_STARTUP_S * len(self._third_party_nodes)

    def launch(self, start: float) -> None:
        temporary_path = self._shared_directory / "start.new"
        temporary_path.write_text(repr(start))
        temporary_path.chmod(0o644)
        temporary_path.replace(self._shared_directory / "start")

    def check(self) -> None:
        if time.monotonic() < self._next_check_at:
            return
        self._next_check_at = time.monotonic() + _CHECK_INTERVAL_S
        with engine.translate_api_errors("monitor the run"):
            filters = {"label": f"{engine.LABEL}={self.folder.path}"}
            running_ids = {container["Id"] for container in self._client.api.containers(filters=filters)}
            for name, shaper in self._shapers.items():
                if shaper.id not in running_ids:
                    raise _build_exit_error(f"the shaper of {name}", shaper)
            for name, node in self._nodes.items():
                if node.id not in running_ids and name not in self._unstarted_nodes:
                    self._check_exit_status(name)

    def _check_exit_status(self, name: str) -> None:
        """Wait for node `name` to exit, and raise UserError if its status is unexpected."""
        status, number = self._nodes[name].wait()["StatusCode"], self._exit_signals.get(name)
        # A third-party node's command may be a job that completes.
        has_completed = status == 0 and name in self._third_party_nodes
        if not (status in (0, _SIGNAL_STATUS_BASE + number) if number else has_completed):
            raise _build_exit_error(f"node {name}", self._nodes[name])

    def signal(self, name: str, number: Signals) -> None:
        node = self._nodes[name]
        with engine.translate_api_errors(f"send {number.name} to node {name}"):
            # A signal reaches only a container's init process, so SIGSTOP pauses the container instead.
            if number == SIGSTOP:
                node.pause()
            elif number != SIGCONT:
                node.kill(number.name)
                self._exit_signals[name] = number
            elif name not in self._exit_signals:
                node.unpause()

    def revive(self, name: str) -> bool:
        node = self._nodes[name]
        with engine.translate_api_errors(f"restart node {name}"):
            node.reload()
            if node.status != "exited":
                return False
            self._check_exit_status(name)
            node.start()
        del self._exit_signals[name]
        return True

    def reports(self) -> list[dict[str, Any]] | None:
        paths = (self._report_directory / f"{node.id}.json" for node in self.network.nodes.values())
        if (reports := read_report_files(paths)) is not None:
            # A third-party node ignores time zero and sends at once, so it starts only now.
            with engine.translate_api_errors("start a node's image"):
                engine.run_in_parallel(lambda name: self._nodes[name].start(), self._unstarted_nodes)
            self._unstarted_nodes = []
        return reports

    def _stop_node(self, name: str) -> None:
        is_third_party = name in self._third_party_nodes
        self._nodes[name].stop(timeout=_THIRD_PARTY_STOP_TIMEOUT_S if is_third_party else int(STOP_TIMEOUT_S))
        self._exit_signals.setdefault(name, SIGTERM)
        if not is_third_party:
            self._check_exit_status(name)

    def _stop_shaper(self, name: str) -> None:
        shaper = self._shapers[name]
        shaper.stop(timeout=int(STOP_TIMEOUT_S))
        if shaper.wait()["StatusCode"]:
            raise _build_exit_error(f"the shaper of {name}", shaper)

    def stop(self) -> None:
        # One thread per node, so that all nodes stop simultaneously.
        with engine.translate_api_errors("stop the run"):
            engine.run_in_parallel(self._stop_node, self._nodes, len(self._nodes))
            engine.run_in_parallel(self._stop_shaper, self._shapers, len(self._shapers))

    def close(self) -> None:
        self._cleanup.close()


PLACE = DockerBackend
