"""The generation of link keys."""

import re

from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.testbed.keys import write_keys


def generate_keys(tmp_path, *links):
    """Write the keys of `links`, and return the text of each by its owner's and neighbour's names."""
    network = Network(Scenario.model_validate({"nodes": {name: {} for name in "abc"}, "links": links}), "t")
    write_keys(network, lambda name: tmp_path / name)
    return {path.parent.name + path.stem: path.read_text() for path in tmp_path.glob("*/*.key")}


def test_both_ends_of_a_link_share_a_unique_key_that_only_the_owner_can_read(tmp_path):
    keys = generate_keys(
        tmp_path, {"between": ["a", "b"]}, {"from": "c", "to": "a"}, {"between": ["b", "c"], "open": True}
    )
    assert keys.keys() == {"ab", "ba", "ac", "ca"}
    assert keys["ab"] == keys["ba"] != keys["ac"] == keys["ca"]
    assert re.fullmatch(r"[0-9a-f]{64}\n", keys["ab"])
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))


def test_rewriting_keeps_existing_keys_and_restores_a_missing_copy(tmp_path):
    original_keys = generate_keys(tmp_path, {"between": ["a", "b"]})
    (tmp_path / "a" / "b.key").unlink()
    assert generate_keys(tmp_path, {"between": ["a", "b"]}) == original_keys
    assert generate_keys(tmp_path, {"between": ["a", "b"], "open": True}) == {}
