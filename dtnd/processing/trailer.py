"""The trailer: the last bundle of a block between dtnd nodes, with the other bundles' notes and lifetimes.

It lets the other bundles be sent exactly as stored. Its payload holds the notes. The other fields are in a
private extension block, which nodes that do not support it ignore.
"""

import math
from itertools import accumulate, chain, groupby, pairwise, repeat
from operator import attrgetter
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from dtnd.agent.bundle import MAX_PATH_LENGTH, NOTES_SERVICE, Note, Transfer
from dtnd.agent.hearsay import Marks
from dtnd.errors import DecodeError
from dtnd.processing.clock import Clock
from dtnd.storage.batch import pack_notes, unpack_notes
from dtnd.wire import BytesLike, bundle as bp
from dtnd.wire.eid import NONE, Ipn
from dtnd.wire.packing import pack, unpack
from dtnd.wire.runs import Run, encode_run

_MAX_REMAINING_MS = 1 << 62
"""Keeps the difference of two remaining lifetimes within a msgpack integer."""
_Count = Annotated[int, Field(ge=0, lt=1 << 32)]
_Path = Annotated[tuple[_Count, ...], Field(max_length=MAX_PATH_LENGTH)]
_Milliseconds = Annotated[int, Field(gt=-(1 << 64), lt=1 << 64)]
_NOTES = TypeAdapter(tuple[tuple[_Count, tuple[bool, _Count, _Path, Marks]], ...])
_HOP_DATA = TypeAdapter(
    tuple[
        tuple[_Count, ...],
        tuple[_Milliseconds, ...],
        Annotated[tuple[_Milliseconds, ...], Field(max_length=16)],
        Annotated[str, Field(max_length=255)],
    ]
)
"""The extension block's fields: run lengths; each run's remaining lifetime, delta-encoded; the sender's
DTN time followed by its unmeasured durations, or empty if it has none; the receiver's name."""


class Trailer(NamedTuple):
    """A decoded trailer, with one entry of `notes` for each other bundle of its block."""

    notes: list[Note | None]
    remaining_ms: list[int] | None = None
    """Each bundle's remaining lifetime at transmission, or None if the sender does not report it."""
    sender_time: float = 0.0
    unmeasured_durations: tuple[float, ...] = ()
    receiver_name: str = ""
    """The receiver's name in the sender's scenario, if that assigns the receiver no explicit `id`."""


def encode_trailer(transfer: Transfer, sender: int, receiver_name: str, clock: Clock) -> bytes:
    """Return the trailer of `transfer`. Repeated calls return the same bytes unless the clock stepped."""
    now, first_bundle = transfer.start_time, transfer.bundles[0]
    runs = [(expires, len(list(run))) for expires, run in groupby(transfer.bundles, attrgetter("expires"))]
    remaining_ms = [min(math.ceil((expires - now) * 1000), _MAX_REMAINING_MS) for expires, _ in runs]
    deltas_ms = [after - before for before, after in pairwise([0, *remaining_ms])]
    durations = clock.get_unmeasured_durations()
    times_ms = [round(seconds * 1000) for seconds in (clock.epoch + now, *durations)] if durations else []
    hop_data = pack(([count for _, count in runs], deltas_ms, times_ms, receiver_name))
    endpoints = Ipn(transfer.neighbour.number, NOTES_SERVICE), Ipn(sender, NOTES_SERVICE), NONE
    creation_time_ms = min(max(1, round((clock.epoch + first_bundle.created) * 1000)), 1 << 63)
    primary = bp.Primary(
        0, bp.CRC32C, *endpoints, creation_time_ms, 0, min(round(first_bundle.flow.lifetime * 1000), 1 << 63)
    )
    extension = bp.encode_block(bp.HOP_DATA, 2, 0, bp.CRC32C, hop_data)
    return encode_run(primary, extension, [pack(pack_notes(list(transfer.notes)))])[0]


def decode_trailer(data: BytesLike, run: Run, bundle_count: int) -> Trailer:
    """Decode the trailer `run`, which follows `bundle_count` bundles in `data`. Raise DecodeError."""
    block_data = {
        block.type: run.sample_data[block.data_start : block.data_end] for block in run.sample.blocks
    }
    block_data[bp.PAYLOAD] = data[run.rows.payload_starts[0] : run.rows.payload_starts[0] + run.rows.sizes[0]]
    try:
        note_runs = _NOTES.validate_python(unpack(block_data[bp.PAYLOAD]), strict=True)
        hop_data = None
        if bp.HOP_DATA in block_data:
            hop_data = _HOP_DATA.validate_python(unpack(block_data[bp.HOP_DATA]), strict=True)
    except ValidationError:
        raise DecodeError("the trailer's notes or hop data do not match their schema") from None
    if (note_count := sum(count for count, _ in note_runs)) != bundle_count or not bundle_count:
        raise DecodeError(f"note_count is {note_count}, expected a non-zero bundle_count {bundle_count}")
    notes = list(unpack_notes(note_runs))
    if hop_data is None:
        return Trailer(notes)
    run_lengths, deltas_ms, times_ms, receiver_name = hop_data
    if len(run_lengths) != len(deltas_ms) or sum(run_lengths) != bundle_count:
        raise DecodeError(
            f"the trailer has {len(deltas_ms)} lifetimes for {len(run_lengths)} runs of "
            f"{sum(run_lengths)} bundles, expected one per run and bundle_count {bundle_count}"
        )
    remaining_ms = list(chain.from_iterable(map(repeat, accumulate(deltas_ms), run_lengths)))
    sender_time, *durations = [milliseconds / 1000 for milliseconds in times_ms or (0,)]
    return Trailer(notes, remaining_ms, sender_time, tuple(durations), receiver_name)
