"""Runs third-party DTN implementations from local builds, for the benchmarks and for tests/interop."""
