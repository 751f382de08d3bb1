"""Congestion controllers: which bundles a node admits, drops and withholds."""
