"""The playbook, run against containers that boot systemd."""

import json
import secrets

import pytest

from tests.support import wait_until
from tests.testbed.deploy.docker_support import (
    BASE_IMAGE,
    POLL_INTERVAL_S,
    check_cli,
    generate_subnet_prefix,
    read_cli_json,
    require_docker,
    require_program,
    run_command,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SCENARIO_TEMPLATE = """
[nodes.earth]
address = "{0}.10"
[nodes.mars]
address = "{0}.11"
[[links]]
between = ["earth", "mars"]
rate = "2.5 Mbit/s"
delay = "0.5s"
contacts = [[0, 3600]]
[[traffic]]
from = "earth"
to = "mars"
size = "1 kB"
interval = "1s"
"""
# systemd needs its own part of the cgroup tree to be writable. The container is not privileged, so it
# cannot access the machine's settings and devices.
BOOT_SCRIPT = """
mount -o remount,bind,rw /sys/fs/cgroup/systemd || mount -o remount,bind,rw /sys/fs/cgroup
mount --make-rshared /
exec /lib/systemd/systemd --unit=multi-user.target
"""


@pytest.fixture
def hosts():
    """Yield a subnet prefix and the container ids of earth and mars, which are booting systemd."""
    require_docker()
    require_program("ansible-playbook")
    subnet, containers = generate_subnet_prefix(), {}
    network_name = f"dtnd-test-{secrets.token_hex(4)}"
    run_command("docker", "network", "create", "--internal", "--subnet", f"{subnet}.0/24", network_name)
    options = ["--network", network_name, "--device=/dev/net/tun", "--tmpfs=/run", "--env=container=docker"]
    options += [f"--cap-add={name}" for name in ("SYS_ADMIN", "NET_ADMIN", "SYS_NICE")]
    try:
        for number, name in enumerate(("earth", "mars"), 10):
            result = run_command(
                "docker",
                "run",
                "-d",
                *options,
                f"--ip={subnet}.{number}",
                BASE_IMAGE,
                "sh",
                "-c",
                BOOT_SCRIPT,
            )
            containers[name] = result.stdout.strip()
        yield subnet, containers
    finally:
        run_command("docker", "rm", "--force", *containers.values(), expected_status=None)
        run_command("docker", "network", "rm", network_name)


def test_the_playbook_installs_nodes_that_exchange_a_file(tmp_path, hosts):
    subnet, containers = hosts
    output_directory = tmp_path / "out"

    def run_shell(name, script, **options):
        return run_command("docker", "exec", "-i", containers[name], "sh", "-c", script, **options).stdout

    def run_playbook():
        result = run_command(
            "ansible-playbook", "install.yml", "-e", "dtnd_lead=1", cwd=output_directory, expected_status=None
        )
        assert result.returncode == 0, result.stdout[-3000:] + run_shell(
            "mars", "journalctl -n 40 -u 'dtnd-*'"
        )
        return result.stdout

    (tmp_path / "pair.toml").write_text(SCENARIO_TEMPLATE.format(subnet))
    check_cli("deploy", "hosts", tmp_path / "pair.toml", "--out", output_directory)
    (output_directory / "host_vars").mkdir()
    for name, container in containers.items():
        connection = {"ansible_connection": "community.docker.docker", "ansible_docker_host": container}
        (output_directory / "host_vars" / f"{name}.json").write_text(
            json.dumps(connection | {"ansible_become_method": "su"})
        )
        wait_until(
            lambda name=name: (
                run_shell(name, "systemctl is-active multi-user.target", expected_status=None) == "active\n"
            ),
            90,
            POLL_INTERVAL_S,
        )
    run_playbook()

    payload = secrets.token_hex(100_000)
    run_shell("earth", "dtnd send --state /var/lib/dtnd ipn:2.7 -", input=payload)
    receive_command = (
        "dtnd recv --state /var/lib/dtnd 7 --out /root/in --count 1 --timeout 90 >&2 && cat /root/in/*"
    )
    assert run_shell("mars", receive_command) == payload

    (neighbour,) = json.loads(run_shell("mars", "dtnd status --state /var/lib/dtnd --json"))["neighbours"]
    assert neighbour["keyed"] and not neighbour["plan_differs"]
    assert run_shell("mars", "stat -c %U:%a /etc/dtnd/keys /etc/dtnd/keys/earth.key").split() == [
        "dtnd:700",
        "dtnd:600",
    ]
    assert run_shell("mars", "systemd-analyze verify /etc/systemd/system/dtnd-*.service 2>&1") == ""
    run_shell("mars", "systemd-analyze security --threshold=25 dtnd-node dtnd-shaper")
    # In a container, systemd silently skips hardening that it cannot apply, so check that it is in effect.
    proc_directory = "/proc/$(systemctl show --value -p MainPID dtnd-node)"
    confinement = run_shell("mars", f"cat {proc_directory}/status {proc_directory}/mounts")
    assert "Seccomp:\t2" in confinement and "CapBnd:\t0000000000000000" in confinement
    assert [line.split()[3][:2] for line in confinement.splitlines() if line.split()[1:2] == ["/"]] == ["ro"]

    summary = read_cli_json("gather", output_directory, "--out", tmp_path / "results")
    assert (
        summary["delivered"] > 0 and summary["balanced"] and (tmp_path / "results" / "report.html").exists()
    )
    assert [link["measured_delay_s"] >= 0.5 for link in summary["links"]] == [True, True]

    assert run_playbook().count("changed=0") == 2

    run_shell("earth", "dtnd send --state /var/lib/dtnd ipn:2.7 -", input="kept")
    (output_directory / "start").unlink()
    check_cli(
        "deploy", "hosts", tmp_path / "pair.toml", "--out", output_directory, "--set", "nodes.mars.id=7"
    )
    rejection = run_command("ansible-playbook", "install.yml", cwd=output_directory, expected_status=2)
    assert (
        "with id = 2" in rejection.stdout and run_shell("mars", "systemctl is-active dtnd-node") == "active\n"
    )
    check_cli("deploy", "hosts", tmp_path / "pair.toml", "--out", output_directory)
    run_playbook()
    assert run_shell("mars", f"rm /root/in/* && {receive_command}") == "kept"
    old_record = json.loads(run_shell("mars", "dtnd record --state /var/lib/dtnd/earlier/*"))
    assert old_record["tally"]["delivered"] >= summary["delivered"]

    run_shell("earth", "systemctl stop dtnd-shaper")
    assert run_shell("earth", "systemctl is-active dtnd-node", expected_status=3) == "inactive\n"
