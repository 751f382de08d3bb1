"""`dtnd reload`."""

import json
import socket

from dtnd.cli import console, options
from dtnd.errors import UserError
from dtnd.storage.state_directory import RELOAD_SOCKET, open_socket_path, translate_connection_errors


def reload_node(state_directory: options.StateDirectory, as_json: options.Json = False) -> None:
    """Reload a running node's scenario and keys. On an error, the node is unchanged."""
    with (
        translate_connection_errors(state_directory, UserError),
        socket.socket(socket.AF_UNIX) as connection,
        open_socket_path(state_directory, RELOAD_SOCKET) as path,
    ):
        connection.connect(path)
        with connection.makefile("rb") as stream:
            text = stream.read()
    if not text:
        raise UserError(f"{state_directory}: the node stopped; see its log")
    response = json.loads(text)
    if "error" in response:
        raise UserError(f"{response['error']} (the node keeps its plan)")
    console.print_warnings(response["warnings"], prefix="")
    changes = [
        f"{change} {', '.join(names)}"
        for change in ("added", "removed")
        if (names := response[f"neighbours_{change}"])
    ]
    heading = f"reloaded {response['scenario']} with {response['bundles']} bundles stored"
    console.print_result(as_json, response, "; ".join([heading, *changes]))
