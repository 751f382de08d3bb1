"""`dtnd record`."""

import json

from dtnd.cli import options


def print_record(state_directory: options.StateDirectory) -> None:
    """Print the run record of a running or stopped node as JSON. `dtnd gather` collects these."""
    from dtnd.storage.run_record import read_record

    print(json.dumps(read_record(state_directory).to_plain()))
