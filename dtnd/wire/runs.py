"""The fast path for many bundles. A run is consecutive bundles that differ only in timestamp and payload.

The encoder and the scanner take a run's constant bytes from the strict codec in `dtnd.wire.bundle`, and write
or verify only the variable fields.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from dtnd.wire import BytesLike
from dtnd.wire.bundle import (
    CRC32C,
    HOP_DATA,
    PAYLOAD,
    DecodedBundle,
    Primary,
    crc32c,
    decode,
    encode,
    encode_block,
)
from dtnd.wire.cbor import BYTES, UNSIGNED, encode_head

_BLANK_CRC = bytes(4)
_BLANK_END = b"\x44" + _BLANK_CRC
_TRAILER = struct.Struct(">BIB")
"""The bytes after a payload: the CBOR head of its CRC, the CRC, and the break code that ends the bundle."""
_FORMAT_BY_WIDTH = {1: "B", 2: "H", 4: "I", 8: "Q"}
_PAYLOAD_HEAD = encode_block(PAYLOAD, 1, 0, CRC32C, b"")[:5]
_MAX_LAYOUTS = 8


class Rows(NamedTuple):
    """The variable fields of a run, with one entry per bundle. Each bundle starts where the previous ends."""

    creation_times: list[int]
    sequences: list[int]
    payload_starts: list[int]
    sizes: list[int]
    ends: list[int]


class Run(NamedTuple):
    """Consecutive bundles with the same constant fields."""

    sample: DecodedBundle
    """A bundle with the run's constant fields. Its offsets refer to `sample_data`."""
    sample_data: BytesLike
    rows: Rows


class _Layout:
    """Matches bundles whose bytes equal those of `bundle`, except for the timestamp, payload and CRCs."""

    def __init__(self, data: BytesLike, bundle: DecodedBundle) -> None:
        start, payload = bundle.start, bundle.blocks[-1]
        time_offset, sequence_offset, timestamp_end = bundle.timestamp_offsets
        primary_end = bundle.blocks[0].start
        # An integer's initial byte encodes its width, so it is part of the preceding constant.
        variable_spans = [
            (time_offset + 1, sequence_offset),
            (sequence_offset + 1, timestamp_end),
            (primary_end - 4, primary_end),
            (payload.start + 6, payload.data_start),
        ]
        self._constants = [
            bytes(data[low:high]) for (_, low), (high, _) in pairwise([(start, start), *variable_spans])
        ]
        # An integer below 24 lies entirely in its initial byte, so it is constant in this layout.
        self._inline_values = [
            value if low == high else 0
            for (low, high), value in zip(variable_spans, _get_variable_fields(bundle), strict=True)
        ]
        format_codes = (
            f"{len(constant)}s{_FORMAT_BY_WIDTH.get(high - low, '0s')}"
            for constant, (low, high) in zip(self._constants, variable_spans, strict=True)
        )
        self._header = struct.Struct(">" + "".join(format_codes))
        self._crc_offset = primary_end - 4 - start
        self._payload_offset = payload.start - start
        self.sample_data = bytes(data[start : payload.start]) + encode_block(PAYLOAD, 1, 0, 0, b"") + b"\xff"
        self.sample = decode(self.sample_data)

    @staticmethod
    def is_applicable(data: BytesLike, bundle: DecodedBundle) -> bool:
        """Return whether `bundle` has the CRC-32C encoding and the short header that a layout requires."""
        payload = bundle.blocks[-1]
        return (
            bundle.primary.crc_type == CRC32C
            and not bundle.primary.fragment
            and bundle.blocks[0].type != HOP_DATA  # Its content differs in every bundle.
            and payload.start - bundle.start < 2048
            and data[payload.start : payload.start + 5] == _PAYLOAD_HEAD
            and data[payload.data_end] == 0x44
        )

    def match_bundles(self, data: memoryview, offset: int) -> Rows:
        """Return the consecutive bundles from `offset` that match this layout and have valid CRCs."""
        rows = Rows([], [], [], [], [])
        times, sequences, starts, sizes, ends = rows
        unpack, unpack_end, crc, head_size = (
            self._header.unpack_from,
            _TRAILER.unpack_from,
            crc32c,
            self._header.size,
        )
        before_time, before_sequence, before_crc, before_size = self._constants
        inline_time, inline_sequence, _, inline_size = self._inline_values
        crc_offset, payload_offset, blank = self._crc_offset, self._payload_offset, _BLANK_CRC
        try:
            while True:
                gap0, time, gap1, sequence, gap2, primary_crc, gap3, size = unpack(data, offset)
                if (
                    gap0 != before_time
                    or gap1 != before_sequence
                    or gap2 != before_crc
                    or gap3 != before_size
                ):
                    break
                start = offset + head_size
                size = size or inline_size
                payload_end = start + size
                marker, payload_crc, break_code = unpack_end(data, payload_end)
                if (
                    marker != 0x44
                    or break_code != 0xFF
                    or crc(blank, crc(data[offset + 1 : offset + crc_offset])) != primary_crc
                    or crc(blank, crc(data[offset + payload_offset : payload_end + 1])) != payload_crc
                ):
                    break
                offset = payload_end + 6
                times.append(time or inline_time)
                sequences.append(sequence or inline_sequence)
                starts.append(start)
                sizes.append(size)
                ends.append(offset)
        except (struct.error, OverflowError):
            pass  # Either the data ends here, or the strict decoder reports the error in the rest.
        return rows


def _get_variable_fields(bundle: DecodedBundle) -> tuple[int, int, int, int]:
    """Return the variable fields of `bundle`: creation time, sequence number, 0 for the CRC, payload size."""
    payload = bundle.blocks[-1]
    return bundle.primary.creation_time, bundle.primary.sequence, 0, payload.data_end - payload.data_start


class Scanner:
    """Decodes concatenated bundles, with a cache of the most recently used layouts."""

    def __init__(self) -> None:
        self._layouts: list[_Layout] = []

    def scan_bundles(self, data: BytesLike) -> list[Run]:
        """Decode all the bundles in `data` as runs. Raise DecodeError if one is invalid."""
        view, offset, runs = memoryview(data), 0, []
        while offset < len(view):
            runs.append(self._scan_run(view, offset))
            offset = runs[-1].rows.ends[-1]
        return runs

    def _scan_run(self, view: memoryview, offset: int) -> Run:
        """Return the run at `offset` that matches a cached layout.

        If none matches, decode one bundle strictly, as a run of one, and cache its layout if possible.
        """
        for index, layout in enumerate(self._layouts):
            rows = layout.match_bundles(view, offset)
            if rows.ends:
                self._layouts.insert(0, self._layouts.pop(index))
                return Run(layout.sample, layout.sample_data, rows)
        bundle = decode(view, offset)
        if _Layout.is_applicable(view, bundle):
            self._layouts[:] = [_Layout(view, bundle), *self._layouts[: _MAX_LAYOUTS - 1]]
        time, sequence, _, size = _get_variable_fields(bundle)
        return Run(
            bundle, view, Rows([time], [sequence], [bundle.blocks[-1].data_start], [size], [bundle.end])
        )


@lru_cache(maxsize=256)
def _build_template(primary: Primary) -> tuple[bytes, bytes]:
    """Return a bundle's bytes before the timestamp's two integers, and from after them to the primary CRC."""
    data = encode(primary, b"")
    bundle = decode(data)
    return data[: bundle.timestamp_offsets[0]], data[bundle.timestamp_offsets[2] : bundle.blocks[0].start - 4]


@lru_cache(maxsize=4096)
def _encode_payload_header(size: int) -> tuple[bytes, int]:
    """Return the header of a payload block with `size` bytes of data, and the CRC of that header."""
    data = _PAYLOAD_HEAD + encode_head(BYTES, size)
    return data, crc32c(data)


def encode_run(
    primary: Primary, extensions: bytes, payloads: Sequence[BytesLike]
) -> tuple[bytes, list[int], list[int]]:
    """Encode one bundle per payload, with CRC-32C and sequence numbers from `primary.sequence` upwards.

    Return the concatenated bundles, the offset of each payload, and the end offset of each bundle.
    """
    prefix, suffix = _build_template(primary._replace(creation_time=0, sequence=0, crc_type=CRC32C))
    prefix += encode_head(UNSIGNED, primary.creation_time)
    prefix_crc, blank_suffix = crc32c(prefix[1:]), suffix + _BLANK_CRC
    crc, blank_end, pack_end = crc32c, _BLANK_END, _TRAILER.pack
    numbers = range(primary.sequence, primary.sequence + len(payloads))
    width = len(encode_head(UNSIGNED, numbers[0])) if payloads else 0
    if width > 1 and width == len(encode_head(UNSIGNED, numbers[-1])):
        marker = encode_head(UNSIGNED, numbers[0])[0] << 8 * (width - 1)
        sequences = [(marker | number).to_bytes(width) for number in numbers]
    else:
        sequences = [encode_head(UNSIGNED, number) for number in numbers]
    parts: list[BytesLike] = []
    starts, ends = [], []
    offset, size, fixed_bytes = 0, -1, len(prefix) + len(blank_suffix) + len(extensions)
    for sequence, payload in zip(sequences, payloads, strict=True):
        if len(payload) != size:
            size = len(payload)
            payload_head, head_crc = _encode_payload_header(size)
            blocks_header, header_bytes = extensions + payload_head, fixed_bytes + len(payload_head)
        primary_crc = crc(sequence + blank_suffix, prefix_crc).to_bytes(4)
        end = pack_end(0x44, crc(blank_end, crc(payload, head_crc)), 0xFF)
        parts += prefix, sequence, suffix, primary_crc, blocks_header, payload, end
        offset += header_bytes + len(sequence)
        starts.append(offset)
        offset += size + 6
        ends.append(offset)
    return b"".join(parts), starts, ends
