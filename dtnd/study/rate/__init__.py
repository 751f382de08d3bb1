"""Trains the rate controls, and compares them with kernel TCP."""
