"""The expected outcome of each accepted bundle, and the checks of deliveries against it."""

import time
from dataclasses import dataclass, field


@dataclass(eq=False)
class AcceptedBundle:
    bundle_id: str
    payload: bytes = field(repr=False)
    path: list
    """The nodes from its source to its destination."""
    lifetime: float
    speed: float
    """The highest speed of any node since it was sent, which gives an upper bound on its age."""
    sent_at: float
    delivery_count: int = 0
    max_delivery_count: int = 1
    may_be_lost: bool = False

    @property
    def is_missing(self):
        may_have_expired = (time.monotonic() - self.sent_at) * self.speed >= self.lifetime
        return not (self.delivery_count or may_have_expired)


class DeliveryModel:
    def __init__(self):
        self.bundles = {}
        self._backed_up = {}
        self._max_loss_count = 0

    def add_bundle(self, bundle):
        assert bundle.bundle_id not in self.bundles, f"two bundles have the id {bundle.bundle_id}"
        self.bundles[bundle.bundle_id] = bundle

    def check_delivery(self, node, bundle_id, payload):
        assert bundle_id in self.bundles, f"{node} delivered {bundle_id}, which no node accepted"
        bundle = self.bundles[bundle_id]
        is_payload_intact = payload == bundle.payload
        assert is_payload_intact, f"{node} delivered {bundle} with another payload"
        assert node is bundle.path[-1], f"{node} delivered {bundle}, which is for another node"
        bundle.delivery_count += 1
        assert bundle.delivery_count <= bundle.max_delivery_count, f"{node} delivered {bundle} again"

    def record_speed(self, speed):
        for bundle in self.bundles.values():
            bundle.speed = max(bundle.speed, speed)

    def record_backup(self, node, empty_nodes):
        """A bundle is in the backup, or past `node`, if every earlier node of its path stores nothing."""
        self._backed_up[node] = {
            bundle
            for bundle in self.bundles.values()
            if node in bundle.path and empty_nodes.issuperset(bundle.path[: bundle.path.index(node)])
        }

    def record_restore(self, node, discarded_count):
        """`discarded_count` is the number of bundles that `node` has stored since its backup."""
        self._max_loss_count += discarded_count
        for bundle in self.bundles.values():
            if node in bundle.path:
                bundle.may_be_lost |= discarded_count > 0 and bundle not in self._backed_up[node]
                bundle.max_delivery_count += 1

    def record_decommissioning(self, node):
        for bundle in self.bundles.values():
            if node in bundle.path:
                bundle.lifetime = 0

    def list_due_bundles(self):
        """Return the bundles that are neither delivered nor expired, and that no restore accounts for."""
        missing = [bundle for bundle in self.bundles.values() if bundle.is_missing]
        if sum(bundle.may_be_lost for bundle in missing) > self._max_loss_count:
            return missing
        return [bundle for bundle in missing if not bundle.may_be_lost]
