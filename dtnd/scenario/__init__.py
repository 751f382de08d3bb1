"""Scenario files: their schema and loading, and the network, contact plans and traffic that they define."""
