"""Docker operations for `dtnd run`: connecting, building the image, and removing a run's resources.

`python -m dtnd.testbed.deploy.engine RUN_DIRECTORY` waits for the end of its standard input, and then
removes that run's containers and network.
"""

import fcntl
import hashlib
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import docker
from docker.errors import APIError, BuildError, DockerException, ImageNotFound, NotFound

from dtnd.errors import UserError
from dtnd.scenario.network import Network
from dtnd.testbed.deploy import software, tree

LABEL = "dtnd.run"
"""Its value is the run directory, on which the runner holds a lock."""
THREAD_COUNT = 8
MAX_NODES = 250


def run_in_parallel(
    function: Callable[[str], object], items: Iterable[str], thread_count: int = THREAD_COUNT
) -> None:
    """Call `function` on each of `items` in a thread pool, and raise the first exception."""
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(function, items))


def connect() -> docker.DockerClient:
    """Return a client of the local Docker daemon. Raise UserError if it is unreachable or remote."""
    try:
        client = docker.from_env(timeout=300, max_pool_size=MAX_NODES)
    except DockerException as error:
        remedy = "install and start Docker (or set DOCKER_HOST to its socket)"
        if "Permission denied" in str(error):
            remedy = "join the group 'docker', or use sudo"
        raise UserError(f"--on docker cannot reach Docker; {remedy}, or use --on local") from None
    if not client.api.base_url.startswith("http+docker://localhost"):
        raise UserError(
            "--on docker needs this machine's Docker; unset DOCKER_HOST, or use 'dtnd deploy compose'"
        )
    return client


@contextmanager
def translate_api_errors(action: str) -> Iterator[None]:
    """Convert Docker's APIError into the UserError "Docker could not `action`"."""
    try:
        yield
    except APIError as error:
        remedy = "; run 'modprobe tun' as root" if "/dev/net/tun" in str(error) else ""
        raise UserError(f"Docker could not {action}: {error.explanation}{remedy}") from None


def build_image(client: docker.DockerClient, network: Network) -> str:
    """Build the image of this dtnd and the scenario's plug-ins if needed; return its content-hash tag."""
    context = tree.build_archive(software.read_image_files(network) | software.read_package())
    base_image = os.environ.get("DTND_BASE_IMAGE", "")
    tag = f"dtnd-run:{hashlib.sha256(base_image.encode() + context).hexdigest()[:16]}"
    try:
        client.images.get(tag)
    except ImageNotFound:
        try:
            with translate_api_errors("build the nodes' image"):
                client.images.build(
                    fileobj=io.BytesIO(context),
                    custom_context=True,
                    dockerfile="compose/Dockerfile",
                    buildargs={"DTND_BASE_IMAGE": base_image} if base_image else {},
                    tag=tag,
                    rm=True,
                    forcerm=True,
                )
        except BuildError as error:
            log = "".join(str(line.get("stream", "")) for line in error.build_log if isinstance(line, dict))
            raise UserError(
                f"Docker could not build the nodes' image: {error.msg}; the first build needs the network, "
                "or DTND_BASE_IMAGE set to a Debian image with Python 3.11 or newer. Its log ends:\n"
                + "\n".join(f"  {line}" for line in log.strip().splitlines()[-6:])
            ) from None
    return tag


def remove_run(client: docker.DockerClient, run_directory: str) -> None:
    """Remove the containers, and then the network, that are labelled with `run_directory`."""

    def remove_container(container_id: str) -> None:
        try:
            client.api.remove_container(container_id, v=True, force=True)
        except APIError as error:
            # 409: another process is removing it, which must finish before the network can be removed.
            if error.status_code not in (404, 409):
                raise
            with suppress(NotFound):
                client.api.wait(container_id, condition="removed")

    filters = {"label": f"{LABEL}={run_directory}"}
    containers = client.api.containers(all=True, filters=filters)
    run_in_parallel(remove_container, [container["Id"] for container in containers])
    for network in client.api.networks(filters=filters):
        with suppress(NotFound):
            client.api.remove_network(network["Id"])


def lock_directory(run_directory: str) -> int:
    """Return a descriptor that holds an exclusive lock. Raise BlockingIOError if a runner holds it."""
    descriptor = os.open(run_directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def remove_abandoned_runs(client: docker.DockerClient) -> None:
    """Remove the runs whose runner and cleanup process have both died, as in a power failure."""
    # A run's network is removed last, so every unfinished cleanup leaves one.
    for network in client.api.networks(filters={"label": LABEL}):
        run_directory = network["Labels"][LABEL]
        with suppress(BlockingIOError, PermissionError, APIError):
            with suppress(FileNotFoundError):
                os.close(lock_directory(run_directory))
            remove_run(client, run_directory)


if __name__ == "__main__":
    sys.stdin.read()
    remove_run(connect(), sys.argv[1])
