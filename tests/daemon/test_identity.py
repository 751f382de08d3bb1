"""Compatibility of the stored node identity with store format 1."""

from dtnd.daemon.identity import compute_traffic_checksum
from dtnd.scenario.model import Scenario


def test_traffic_checksum_matches_store_format_1():
    explicit_traffic = {"messages": [[1, "M1", "a", "b", 10]]}
    generated_traffic = {"from": "a", "to": ["b"], "size": 5, "interval": 1, "count": 3, "priority": "urgent"}
    scenario = Scenario.model_validate({"traffic": [explicit_traffic, generated_traffic | {"end": 9}]})
    assert compute_traffic_checksum(scenario) == 2187896124
