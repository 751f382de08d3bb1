"""The TCPCLv4 convergence layer adapter (RFC 9174)."""
