"""Command runners and prerequisites for the tests that use Docker. `.ci/docker` builds the images."""

import json
import os
import secrets
import shutil
import subprocess

import pytest

from tests.support import run_cli

BASE_IMAGE, PROMETHEUS_IMAGE = "dtnd-test-base", "dtnd-test-prometheus"
ENVIRONMENT = os.environ | {"DTND_BASE_IMAGE": BASE_IMAGE}
POLL_INTERVAL_S = 0.3
"""For conditions that start a `docker` process."""


def run_command(*command, expected_status=0, **options):
    """Run `command` and return its `CompletedProcess`. Assert its exit status, unless that is None."""
    options = {"env": ENVIRONMENT, "input": ""} | options
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert expected_status in (None, result.returncode), result.stdout + result.stderr
    return result


def check_cli(*arguments, expected_status=0, env=ENVIRONMENT, **options):
    """Call `run_cli` with enough time for an image build, assert the exit status, and return the result."""
    result = run_cli(*arguments, timeout=600, env=env, input="", **options)
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result


def read_cli_json(*arguments, **options):
    """Return the decoded output of `dtnd ARGUMENTS --json`, which must succeed."""
    return json.loads(check_cli(*arguments, "--json", **options).stdout)


def require_program(program):
    """Skip the test unless `program` is installed."""
    if not shutil.which(program):
        pytest.skip(f"requires {program}; run .ci/docker")


def require_docker():
    """Skip the test unless Docker is running and has the test images."""
    require_program("docker")
    if run_command(
        "docker", "image", "inspect", BASE_IMAGE, PROMETHEUS_IMAGE, expected_status=None
    ).returncode:
        pytest.skip("requires Docker and the test images; run .ci/docker")


def generate_subnet_prefix():
    """Return the first three octets of a random private /24 subnet."""
    return f"10.{secrets.randbelow(50) + 150}.{secrets.randbelow(256)}"
