"""dtnd's authentication trailer for LTP segments.

Plain data segments have none. A checkpoint's trailer includes the digest of its block, so that the
authentication tag covers all of the block's data.
"""

from dtnd.link.ltp.link_state import LtpLinkState
from dtnd.wire import ltp
from dtnd.wire.control import AUTHENTICATION_BYTES


def encode_authenticated(link: LtpLinkState, segment: ltp.Segment, digest: bytes = b"") -> bytes:
    """Encode `segment`, with a trailer of `digest` and the authentication tag if `link` has a key."""
    if not link.is_authenticated:
        return ltp.encode(segment)
    return link.authenticator.sign_datagram(
        ltp.encode(segment._replace(trailers={ltp.AUTHENTICATION: digest + bytes(AUTHENTICATION_BYTES)}))
    )
