"""Local bundle delivery (RFC 9171, section 5.7): reads the bundles that wait for a service of this node."""

import math

from dtnd.agent.inbox import Inbox
from dtnd.storage.batch import MAX_READ_BYTES, EncodedBundles
from dtnd.storage.database import ChecksumError
from dtnd.storage.store import Store


def read_deliverable_bundles(
    inbox: Inbox, store: Store, service: int, max_bytes: float = MAX_READ_BYTES, max_count: float = math.inf
) -> EncodedBundles:
    """Take the next unfragmented bundles for `service` from `inbox`, and return them with their bytes.

    They stay in the store until the caller tells the agent that they were delivered. The store drops any
    that fail their checksum, and this skips them.
    """
    while bundles := inbox.pop_bundles(service, max_bytes, max_count):
        try:
            return store.index.read_bundles(bundles)
        except ChecksumError:
            inbox.requeue_bundles(service, [bundle for bundle in bundles if bundle.is_stored])
    return EncodedBundles(b"", [], [], [])
