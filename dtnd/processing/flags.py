"""The bits of `Flow.flags`, which mark the bundles that need more than being forwarded as stored.

The primary block's status report requests keep their own bit positions. All of these values are stored.
"""

from dtnd.wire.reports import REQUEST_FLAGS

REWRITTEN = 1 << 0
"""Some extension blocks change at each hop."""
UNDATED = 1 << 1
"""The expiry time does not follow from the creation time."""
FRAGMENT = 1 << 2
REPORT_UNKNOWN_BLOCK = 1 << 3
"""An extension block that this node cannot process requests a status report."""
UNINTELLIGIBLE, UNSUPPORTED_BLOCK, HOP_LIMIT_EXCEEDED = 1 << 4, 1 << 5, 1 << 6
"""Reasons to delete the bundle on reception."""
EXPIRED_BY_CLOCK = 1 << 7
"""The bundle arrived without an age, and only this node's wall clock says that it has expired."""
REPORT_REQUESTS = sum(REQUEST_FLAGS.values())
