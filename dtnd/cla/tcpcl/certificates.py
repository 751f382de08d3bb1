"""Loads the TLS certificates of a node's authenticated TCP links.

A node pins the certificate in its key directory for each neighbour. There is thus no certificate authority
whose key could leak, and one neighbour cannot impersonate another.
"""

import ssl
from pathlib import Path

from dtnd.cla.keys import check_key_permissions
from dtnd.errors import UserError

_REMEDY = "`dtnd deploy` issues it; or set open = true on the link"


def get_private_key_path(key_directory: Path, name: str) -> Path:
    """Return the path of the PEM file with the private key and certificate of node `name`."""
    return key_directory / f"{name}.pem"


def get_certificate_path(key_directory: Path, name: str) -> Path:
    return key_directory / f"{name}.crt"


def _require_file(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path}: missing, and an authenticated TCP link needs it for TLS; {_REMEDY}")
    return path


def read_certificate(key_directory: Path, neighbour: str) -> bytes:
    """Return the pinned certificate of `neighbour` in DER. Raise UserError if it is missing or invalid."""
    path = _require_file(get_certificate_path(key_directory, neighbour))
    try:
        certificate = ssl.PEM_cert_to_DER_cert(path.read_text(encoding="utf-8-sig"))
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificate)
    except (ValueError, ssl.SSLError):
        raise UserError(f"{path}: not one certificate in PEM; {_REMEDY}") from None
    return certificate


def create_tls_context(
    key_directory: Path, name: str, trusted: list[bytes], is_active: bool
) -> ssl.SSLContext:
    """Return a mutual TLS 1.3 context for node `name` that trusts only the DER certificates `trusted`.

    The active entity is the TLS client. Raise UserError if the key is missing, invalid or open to all users.
    """
    path = _require_file(get_private_key_path(key_directory, name))
    check_key_permissions(path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if is_active else ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not is_active:
        context.num_tickets = 0
    context.load_verify_locations(cadata=b"".join(trusted))
    try:
        context.load_cert_chain(path, password=b"")
    except ssl.SSLError:
        raise UserError(f"{path}: not an unencrypted key and its certificate in PEM; {_REMEDY}") from None
    return context
