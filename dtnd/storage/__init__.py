"""The persistent bundle store and the node's state directory."""
