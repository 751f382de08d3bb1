"""The Licklider Transmission Protocol (RFC 5326), without I/O.

`engine`, `sender` and `receiver` implement the RFC and interoperate with third-party engines. The subclasses
in `extensions` are used between two dtnd nodes. Times are scenario seconds.
"""
