"""msgpack with an extension type for the unsigned 128-bit integers that bundle ids need."""

from typing import Any

import msgpack

from dtnd.errors import DecodeError

_BIG_INTEGER = 1


def _encode_big_integer(value: object) -> msgpack.ExtType:
    if not isinstance(value, int):
        raise TypeError(f"{type(value).__name__} values cannot be sent or stored")
    return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(16))


def _decode_big_integer(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER or len(data) != 16:
        raise ValueError(f"unknown extension type {code} with {len(data)} bytes")
    return int.from_bytes(data)


def pack(value: Any) -> bytes:
    return msgpack.packb(value, default=_encode_big_integer)


def unpack(data: bytes | bytearray | memoryview) -> Any:
    """Decode one msgpack value, with arrays as tuples. Raise DecodeError."""
    try:
        return msgpack.unpackb(data, use_list=False, strict_map_key=False, ext_hook=_decode_big_integer)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise DecodeError(f"not msgpack: {error or type(error).__name__}") from None
