"""The application agent (RFC 9171, section 3.1): the application socket and built-in services."""
