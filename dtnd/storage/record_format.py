"""The format of a record in the store's file.

LMDB has no checksums, so each record has a header with its table, key and checksum. The header begins with
the store's random marker, which a payload cannot predict. `scan_records` uses it to find records in a file
whose B-tree is corrupt.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dtnd.wire import BytesLike
from dtnd.wire.bundle import crc32c

META, DATA, INDEX, NOTES, ARRIVED, ROWS = TABLES = "meta", "data", "index", "notes", "arrived", "rows"
DATA_END = "data end"
"""The pseudo-table of a second header that follows a DATA value. Either header locates the value."""
_TABLES_BY_CODE = (*TABLES, DATA_END)

MARKER_BYTES = 8
_HEADER_FIELDS = struct.Struct(f">{MARKER_BYTES}sBB12sQII")
HEADER_BYTES = _HEADER_FIELDS.size + 4
_SCAN_BYTES = 4 << 20
_SECTOR_BYTES = 4096


class Header(NamedTuple):
    """The decoded header of a record. `commit` is the id of the LMDB transaction that wrote it."""

    table: str
    key: bytes
    commit: int
    length: int
    checksum: int
    """Zero for a DATA value, whose checksums are in the index record of its batch."""


def encode_header(marker: bytes, table: str, key: bytes, commit: int, value: BytesLike) -> bytes:
    """Return the header for `value`, written under `key` in `table` by transaction `commit`."""
    checksum = 0 if table in (DATA, DATA_END) else crc32c(value)
    fields = _HEADER_FIELDS.pack(
        marker, _TABLES_BY_CODE.index(table), len(key), key, commit, len(value), checksum
    )
    return fields + crc32c(fields).to_bytes(4)


def read_header(record: BytesLike) -> Header | None:
    """Decode the header at the start of `record`. Return None if it is truncated or fails its CRC."""
    fields = record[: _HEADER_FIELDS.size]
    if len(record) < HEADER_BYTES or crc32c(fields) != int.from_bytes(
        record[_HEADER_FIELDS.size : HEADER_BYTES]
    ):
        return None
    _, table_code, key_length, key, *rest = _HEADER_FIELDS.unpack(fields)
    return Header(_TABLES_BY_CODE[table_code], key[:key_length], *rest)


def extract_value(record: bytes, table: str, key: bytes) -> bytes | None:
    """Return the value in `record`, or None if it fails a checksum or belongs to another table or key."""
    if (header := read_header(record)) is None or header[:2] != (table, key):
        return None
    value = record[HEADER_BYTES : HEADER_BYTES + header.length]
    return value if crc32c(value) == header.checksum else None


def read_file_range(descriptor: int, start: int, length: int) -> bytes:
    """Read `length` bytes at offset `start`, with zeros for unreadable sectors and beyond the end of file."""
    with suppress(OSError):
        if len(data := os.pread(descriptor, length, start)) == length:
            return data
    buffer = bytearray(length)
    for sector in range(start - start % _SECTOR_BYTES, start + length, _SECTOR_BYTES):
        offset = max(sector, start)
        with suppress(OSError):
            data = os.pread(descriptor, min(sector + _SECTOR_BYTES, start + length) - offset, offset)
            buffer[offset - start : offset - start + len(data)] = data
    return bytes(buffer)


def scan_records(descriptor: int, marker: bytes) -> Iterator[tuple[Header, int]]:
    """Yield the header and the value's offset of each intact record in the file.

    Overwritten and deleted records are included. DATA values are not verified.
    """
    size = os.fstat(descriptor).st_size
    for start in range(0, size, _SCAN_BYTES):
        chunk = read_file_range(descriptor, start, min(_SCAN_BYTES + HEADER_BYTES, size - start))
        marker_offset = -1
        while 0 <= (marker_offset := chunk.find(marker, marker_offset + 1)) < _SCAN_BYTES:
            if header := read_header(chunk[marker_offset : marker_offset + HEADER_BYTES]):
                value_offset = start + marker_offset + HEADER_BYTES
                if header.table == DATA_END:
                    yield header._replace(table=DATA), start + marker_offset - header.length
                elif (
                    header.table == DATA
                    or crc32c(read_file_range(descriptor, value_offset, header.length)) == header.checksum
                ):
                    yield header, value_offset
