"""Generates each link's key, and certificates for the nodes that have an authenticated TCP link."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path

from dtnd.errors import UserError
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair

KEY_BYTES = 32


def _write_private_file(path: Path, data: bytes) -> None:
    # An existing file would keep its permissions.
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)


def _write_certificates(network: Network, get_directory: Callable[[str], Path], pairs: list[Pair]) -> None:
    """Give the sender of each of `pairs` its own key and certificate, and the receiver that certificate."""
    from dtnd.cla.tcpcl.certificates import get_certificate_path, get_private_key_path
    from dtnd.testbed.certificates import extract_certificate, issue_certificate

    for sender, receiver in pairs:
        name = network.names[sender]
        path = get_private_key_path(get_directory(name), name)
        pem = path.read_bytes() if path.exists() else issue_certificate(f"ipn:{sender}.0")
        try:
            certificate = extract_certificate(pem)
        except ValueError:
            raise UserError(f"{path}: contains no certificate; delete it to have a new one issued") from None
        _write_private_file(path, pem)
        _write_private_file(get_certificate_path(get_directory(network.names[receiver]), name), certificate)


def _is_authenticated(network: Network, pair: Pair) -> bool:
    return not (network.transport_settings[pair].open and network.transport_settings[pair[::-1]].open)


def write_keys(network: Network, get_directory: Callable[[str], Path]) -> None:
    """Write each link's key to `<neighbour>.key`, mode 0600, in `get_directory(node name)` at both ends.

    A key that either end already has is kept, so that rewriting a running deployment does not break it.
    A link that is `open` in both directions gets no key. Each end of an authenticated TCP link also gets
    its own `<name>.pem`, which is kept likewise, and `<neighbour>.crt`.
    """
    for name in network.nodes:
        get_directory(name).mkdir(mode=0o700, parents=True, exist_ok=True)
    for pair in (pair for pair in network.transport_settings if pair[0] <= pair[1]):
        first, second = (network.names[number] for number in pair)
        paths = get_directory(first) / f"{second}.key", get_directory(second) / f"{first}.key"
        existing_key = next((path.read_bytes() for path in paths if path.exists()), None)
        key = existing_key or f"{secrets.token_hex(KEY_BYTES)}\n".encode()
        for path in paths:
            if _is_authenticated(network, pair):
                _write_private_file(path, key)
            else:
                path.unlink(missing_ok=True)
    if tls_pairs := [pair for pair in network.tcp_pairs if _is_authenticated(network, pair)]:
        _write_certificates(network, get_directory, tls_pairs)
