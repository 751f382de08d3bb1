"""TLS for a TCPCL session (RFC 9174, section 4.4), on memory buffers."""

import ssl
from contextlib import suppress

from dtnd.wire import BytesLike

_MAX_RECORD_BYTES = 1 << 14


class TlsLayer:
    """One end of a TLS connection. After an `ssl.SSLError`, `read_output` returns the alert to send."""

    def __init__(self, context: ssl.SSLContext, is_active: bool) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=not is_active)
        self.peer_certificate: bytes | None = None
        """In DER, once the handshake is complete."""

    def decrypt_data(self, data: BytesLike) -> bytes:
        """Advance the handshake with the received `data`, and return any plaintext that is available."""
        self._incoming.write(data)
        records = []
        with suppress(ssl.SSLWantReadError):
            if self.peer_certificate is None:
                self._tls.do_handshake()
                self.peer_certificate = self._tls.getpeercert(binary_form=True)
            while record := self._tls.read(_MAX_RECORD_BYTES):
                records.append(record)
        return b"".join(records)

    def encrypt_data(self, data: BytesLike) -> None:
        """Queue the plaintext `data` for `read_output`."""
        self._tls.write(data)

    def close(self) -> None:
        """Queue a close_notify alert, without waiting for the peer's."""
        with suppress(ssl.SSLError):
            self._tls.unwrap()

    def read_output(self) -> bytes:
        """Return the TLS records to write to the connection."""
        return self._outgoing.read()
