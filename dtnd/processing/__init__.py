"""Bundle processing (RFC 9171, section 5) on stored bytes, one procedure per module."""
