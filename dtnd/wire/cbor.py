"""A cursor over the CBOR types that frame a bundle. Unlike a general decoder, it exposes byte offsets."""

from dataclasses import dataclass

from dtnd.errors import DecodeError
from dtnd.wire import BytesLike

UNSIGNED, BYTES, TEXT, ARRAY = 0, 2, 3, 4
"""CBOR major types (RFC 8949, section 3.1)."""
_TYPE_NAMES = {
    UNSIGNED: "an unsigned integer",
    BYTES: "a byte string",
    TEXT: "a text string",
    ARRAY: "an array",
}


def encode_head(major_type: int, value: int) -> bytes:
    """Return the head of a CBOR item, in its shortest form. `value` is the integer or the length."""
    if value < 24:
        return bytes([major_type << 5 | value])
    size_log2 = (value > 0xFF) + (value > 0xFFFF) + (value > 0xFFFF_FFFF)
    return bytes([major_type << 5 | 24 + size_log2]) + value.to_bytes(1 << size_log2)


@dataclass(slots=True)
class Cursor:
    """A read offset in `data`. Methods raise DecodeError, which names the field, on invalid or short data."""

    data: BytesLike
    offset: int = 0

    def peek(self, field_name: str) -> int:
        """Return the next byte without advancing."""
        if self.offset >= len(self.data):
            raise DecodeError(f"the data ends at byte {self.offset}, before {field_name}")
        return self.data[self.offset]

    def read(self, major_type: int, field_name: str) -> int:
        """Read the head of an item of `major_type`. Return the integer, or the string's or array's length."""
        initial_byte = self.peek(field_name)
        if initial_byte >> 5 != major_type or initial_byte & 31 > 27:
            raise DecodeError(
                f"{field_name} at byte {self.offset} should be {_TYPE_NAMES.get(major_type, 'an integer')}"
            )
        self.offset += 1
        if initial_byte & 31 < 24:
            return initial_byte & 31
        return int.from_bytes(self.data[self.offset : self.skip_bytes(1 << (initial_byte & 3), field_name)])

    def skip_bytes(self, size: int, field_name: str) -> int:
        """Advance by `size` bytes and return the new offset."""
        if self.offset + size > len(self.data):
            raise DecodeError(f"the data ends at byte {len(self.data)}, within {field_name}")
        self.offset += size
        return self.offset

    def read_string(self, major_type: int, field_name: str) -> tuple[int, int]:
        """Advance past a string of `major_type` and return the start and end offsets of its contents."""
        size = self.read(major_type, field_name)
        return self.offset, self.skip_bytes(size, field_name)
