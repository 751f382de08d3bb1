"""`dtnd inspect`."""

import mmap
import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any

import typer

from dtnd.cli import console, options
from dtnd.errors import DecodeError, UserError
from dtnd.wire import bundle as bp, reports
from dtnd.wire.extensions import decode_extension_blocks

_MAX_HEX_DUMP_BYTES = 256
_STATUS_REPORT_PREFIX = b"\x82\x01"
"""The CBOR start of an administrative record of type 1 (RFC 9171, 6.1)."""


def _describe_block(data: memoryview, block: bp.Block) -> dict[str, Any]:
    """Return the header fields of `block`, and the data of a short extension block in hexadecimal."""
    fields: dict[str, Any] = {
        "type": block.type,
        "name": bp.BLOCK_NAMES.get(block.type, "unknown"),
        "number": block.number,
        "flags": block.flags,
        "crc_type": block.crc_type,
        "length": block.data_end - block.data_start,
    }
    if block.type != bp.PAYLOAD and fields["length"] <= _MAX_HEX_DUMP_BYTES:
        fields["data_hex"] = data[block.data_start : block.data_end].hex()
    return fields


def _describe_status_report(payload: memoryview) -> dict[str, Any]:
    report = reports.decode(payload)
    reason = reports.REASONS[report.reason] if report.reason < len(reports.REASONS) else "unknown"
    fields = {"report_on": report.id, "events": report.events, "reason_code": report.reason, "reason": reason}
    return fields | ({"report_on_fragment": list(report.fragment)} if report.fragment else {})


def _describe_block_contents(data: memoryview, bundle: bp.DecodedBundle) -> dict[str, Any]:
    """Return the fields of the known extension blocks and of a status report payload.

    Decode errors are ignored, because the block list shows such blocks anyway.
    """
    fields: dict[str, Any] = {}
    with suppress(DecodeError):
        info = decode_extension_blocks(data, bundle)
        fields = {"previous_node": info.previous_node and str(info.previous_node), "age_ms": info.age_ms}
        fields |= dict(zip(("hop_limit", "hop_count"), info.hop_limit_and_count or (), strict=False))
    if bundle.primary.flags & bp.IS_ADMINISTRATIVE:
        with suppress(DecodeError):
            fields |= _describe_status_report(data[bundle.blocks[-1].data_start : bundle.blocks[-1].data_end])
    return options.omit_unset(fields)


def _map_file(path: Path) -> memoryview:
    """Memory-map `path`, or read it if its size is 0, as a pipe's is."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return memoryview(file.read())


def _describe_bundle(data: memoryview) -> dict[str, Any]:
    """Return the JSON fields of one encoded bundle or bare status report. Raise DecodeError otherwise."""
    if bytes(data[:2]) == _STATUS_REPORT_PREFIX:
        return _describe_status_report(data)
    bundle = bp.decode(data)
    if bundle.end < len(data):
        raise DecodeError(f"{len(data) - bundle.end} trailing bytes follow the bundle")
    primary, payload = bundle.primary, bundle.blocks[-1]
    return {
        "source": str(primary.source),
        "destination": str(primary.destination),
        "report_to": str(primary.report_to),
        "flags": primary.flags,
        "primary_crc_type": primary.crc_type,
        "creation_time_ms": primary.creation_time,
        "sequence": primary.sequence,
        "lifetime_ms": primary.lifetime,
        **dict(zip(("fragment_offset", "total_length"), primary.fragment or (), strict=False)),
        "payload_length": payload.data_end - payload.data_start,
        "payload_sha256": sha256(data[payload.data_start : payload.data_end]).hexdigest(),
        **_describe_block_contents(data, bundle),
        "blocks": [_describe_block(data, block) for block in bundle.blocks],
    }


def inspect_bundle(
    file: Annotated[Path, typer.Argument(help="File with one BPv7 bundle, or a status report from recv.")],
    as_json: options.Json = False,
) -> None:
    """Decode a bundle and verify its CRCs."""
    try:
        fields = _describe_bundle(_map_file(file))
    except DecodeError as error:
        raise UserError(f"{file}: not one complete BPv7 bundle: {error}") from None
    block_format = "block {number:<12}{name} ({type}), flags {flags:#x}, CRC {crc_type}, {length} B"
    # A dtn: endpoint ID is untrusted text, so escape terminal control codes.
    lines = [
        f"{key:<17} {value if str(value).isprintable() else ascii(value)}"
        for key, value in fields.items()
        if key != "blocks"
    ]
    console.print_result(as_json, fields, *lines, *map(block_format.format_map, fields.get("blocks", [])))
