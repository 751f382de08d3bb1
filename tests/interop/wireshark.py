"""Reads packet captures with tshark."""

import shutil
import subprocess

import pytest

ERROR_FILTER = '_ws.expert.severity == "Error" || _ws.malformed'


def read_packet_fields(capture_path, display_filter, *field_names):
    """Return a row of `field_names` per packet matching `display_filter`. Commas join repeated fields."""
    if not shutil.which("tshark"):
        pytest.skip("needs tshark")
    command = [
        "tshark",
        "-n",
        "-2",
        "-r",
        capture_path,
        "-Y",
        display_filter,
        "-T",
        "fields",
        "-o",
        "ip.check_checksum:TRUE",
    ]
    result = subprocess.run(
        [*command, *(f"-e{name}" for name in field_names)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return [line.split("\t") for line in result.stdout.splitlines()]
