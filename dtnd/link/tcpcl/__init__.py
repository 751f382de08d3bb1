"""The TCPCLv4 session state machine (RFC 9174), without I/O."""
