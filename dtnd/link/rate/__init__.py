"""Rate control for the LTP sender: its pacing rate and its limits on unacknowledged data."""
