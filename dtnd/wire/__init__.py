"""Encoders and decoders of the wire formats. They perform no network I/O and read no clock."""

BytesLike = bytes | bytearray | memoryview
