"""Convergence layer adapters (RFC 9171, section 7), the control channel, and their sockets."""
