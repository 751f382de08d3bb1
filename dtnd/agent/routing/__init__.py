"""Routers, which select the bundles to send to each neighbour."""
