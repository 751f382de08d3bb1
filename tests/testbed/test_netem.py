"""Runs the host shapers' tests again under real netem: on this kernel if it has netem, else in a VM."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dtnd.testbed.iproute import IprouteError, run_batch
from dtnd.testbed.lan import Namespace


def has_netem():
    namespace = Namespace()
    try:
        run_batch("tc", ["qdisc add dev lo root netem"], namespace.enter_namespace)
    except IprouteError:
        return False
    finally:
        os.close(namespace.descriptor)
    return True


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_host_shaper_tests_pass_with_netem(namespaces, request):
    vm_prefix = []
    if not has_netem():
        if not shutil.which("qemu-system-x86_64"):
            pytest.skip("requires netem, or qemu-system-x86_64")
        vm_prefix = [request.getfixturevalue("shared_directory") / "tools" / "netem-vm"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider"]
    command.append(Path(__file__).with_name("test_host_shapers.py"))
    result = subprocess.run(
        [*vm_prefix, "env", "DTND_SHAPER=netem", *command], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
