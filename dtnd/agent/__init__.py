"""The bundle protocol agent: one node's decisions. It has no I/O or clock, and is given its randomness."""
