"""The discrete-event simulator, which runs agents in virtual time."""
