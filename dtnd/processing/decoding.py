"""Decodes received blocks into the agent's bundle records. `reception` acts on the flags set here."""

from hashlib import blake2b
from itertools import groupby, repeat
from operator import attrgetter, itemgetter

from dtnd.agent.bundle import EMPTY_NOTE, NORMAL_PRIORITY, NOTES_SERVICE, Bundle, Flow
from dtnd.agent.fragmentation import build_fragment
from dtnd.agent.reassembly import MAX_TOTAL_BYTES
from dtnd.errors import DecodeError
from dtnd.processing.clock import Clock
from dtnd.processing.expiry import BlockArrival
from dtnd.processing.flags import (
    EXPIRED_BY_CLOCK,
    HOP_LIMIT_EXCEEDED,
    REPORT_REQUESTS,
    REPORT_UNKNOWN_BLOCK,
    REWRITTEN,
    UNDATED,
    UNINTELLIGIBLE,
    UNSUPPORTED_BLOCK,
)
from dtnd.processing.fragmentation import build_fragment_flow
from dtnd.processing.incarnations import IncarnationIndex, compute_hashed_ids
from dtnd.processing.node_directory import NodeDirectory
from dtnd.processing.trailer import Trailer, decode_trailer
from dtnd.storage.batch import EncodedBundles
from dtnd.wire import BytesLike, bundle as bp
from dtnd.wire.eid import is_anonymous
from dtnd.wire.extensions import ExtensionBlockInfo, decode_extension_blocks
from dtnd.wire.ids import SEQUENCE_BITS, SEQUENCE_MASK, compute_hashed_id, get_first_id, is_hashed_id
from dtnd.wire.runs import Run, Scanner

_MAX_CACHED_LAYOUTS = 64


def _convert_to_fragment(bundle: Bundle, primary: bp.Primary) -> Bundle:
    """Return the record of the fragment that `primary` describes, or `bundle` flagged as unintelligible."""
    offset, total = primary.fragment or (0, 0)
    if offset + bundle.size > total or total > MAX_TOTAL_BYTES or (total and not bundle.size):
        bundle.flow = bundle.flow._replace(flags=bundle.flow.flags | UNINTELLIGIBLE)
        return bundle
    flow = build_fragment_flow(bundle.flow, bundle.id, primary, total)
    return build_fragment(flow, offset, bundle.size, bundle.expires)


class BundleDecoder:
    """Decodes a run of bundles at a time: consecutive bundles that differ only in timestamp and payload."""

    def __init__(
        self, directory: NodeDirectory, node_number: int, incarnations: IncarnationIndex, clock: Clock
    ) -> None:
        self._directory, self._node_number = directory, node_number
        self._incarnations, self._clock = incarnations, clock
        self.scanner = Scanner()
        self._classified_layouts: dict[bytes, tuple[Flow, ExtensionBlockInfo]] = {}

    def decode_block(self, block: BytesLike, start_time: float, now: float, delay: float) -> EncodedBundles:
        """Return the records and bytes of the bundles in `block`, without its trailer. Raise DecodeError.

        The block's first byte arrived at `start_time`, over a link whose planned one-way delay is `delay`.
        """
        runs, arrival = self.scanner.scan_bundles(block), BlockArrival(self._clock, start_time, delay)
        trailer = self._pop_trailer(block, runs)
        remaining_ms = trailer and trailer.remaining_ms
        if trailer and trailer.unmeasured_durations:
            arrival.add_unmeasured_durations(trailer.sender_time, list(trailer.unmeasured_durations))
        encoded = EncodedBundles(block, [], [], [])
        self._incarnations.begin_block()
        for run in runs:
            first = len(encoded.bundles)
            run_remaining_ms = remaining_ms[first : first + len(run.rows.ends)] if remaining_ms else None
            encoded.bundles.extend(self._build_records(run, block, arrival, run_remaining_ms, now))
            encoded.payload_starts.extend(run.rows.payload_starts)
            encoded.ends.extend(run.rows.ends)
        if trailer is None:
            return encoded
        if any(note != EMPTY_NOTE for note, _ in groupby(trailer.notes)):
            for bundle, note in zip(encoded.bundles, trailer.notes, strict=True):
                bundle.note = note or EMPTY_NOTE
        return encoded._replace(data=memoryview(block)[: encoded.ends[-1]])

    def _pop_trailer(self, block: BytesLike, runs: list[Run]) -> Trailer | None:
        """Remove the trailer from `runs` and decode it. Return None if the block has none."""
        endpoint = self._node_number, NOTES_SERVICE
        indices = [index for index, run in enumerate(runs) if run.sample.primary.destination == endpoint]
        if not indices:
            return None
        if indices != [len(runs) - 1]:
            raise DecodeError(
                f"the block's trailer is run {indices[0] + 1} of {len(runs)}, expected the last"
            )
        last_run = runs.pop()
        trailer = decode_trailer(block, last_run, sum([len(run.rows.ends) for run in runs]))
        if trailer.receiver_name and self._directory.get_number(trailer.receiver_name) != self._node_number:
            raise DecodeError(
                f"its scenario has {trailer.receiver_name!r} as ipn:{self._node_number}, which is this node; "
                "give both one scenario, with an id for each node"
            )
        return trailer

    def classify_run(self, run: Run) -> tuple[Flow, ExtensionBlockInfo]:
        """Return the flow of the run's bundles, with its flags, and the content of their extension blocks."""
        # The scanner returns the same small `bytes` sample for each run of a known layout.
        if type(run.sample_data) is not bytes:
            return self._classify_layout(run)
        if run.sample_data not in self._classified_layouts:
            if len(self._classified_layouts) >= _MAX_CACHED_LAYOUTS:
                self._classified_layouts.clear()
            self._classified_layouts[run.sample_data] = self._classify_layout(run)
        return self._classified_layouts[run.sample_data]

    def _classify_layout(self, run: Run) -> tuple[Flow, ExtensionBlockInfo]:
        """Compute the result of `classify_run`, by the rules of RFC 9171, sections 4.4.3 and 5.6."""
        primary = run.sample.primary
        source = self._directory.resolve_endpoint(primary.source)
        destination = self._directory.resolve_destination(primary.destination)
        try:
            extensions, flags = decode_extension_blocks(run.sample_data, run.sample), 0
        except DecodeError:
            extensions, flags = ExtensionBlockInfo(), UNINTELLIGIBLE
        # Reports about reports could recurse without end, and a report cannot identify an anonymous bundle.
        if not (primary.flags & bp.IS_ADMINISTRATIVE or is_anonymous(primary.source)):
            flags |= primary.flags & REPORT_REQUESTS
            flags |= REPORT_UNKNOWN_BLOCK * bool(extensions.unknown_block_flags & bp.REPORT_IF_UNKNOWN)
        flags |= REWRITTEN * bool(extensions.rewritten_numbers)
        flags |= UNSUPPORTED_BLOCK * bool(extensions.unknown_block_flags & bp.DELETE_IF_UNKNOWN)
        if (
            extensions.hop_limit_and_count
            and extensions.hop_limit_and_count[1] + (destination.node != self._node_number)
            > extensions.hop_limit_and_count[0]
        ):
            flags |= HOP_LIMIT_EXCEEDED
        priority, lifetime = (
            extensions.origin[1] if extensions.origin else NORMAL_PRIORITY,
            primary.lifetime / 1000,
        )
        return Flow(source.node, *destination, lifetime, priority, source.service, flags), extensions

    def _build_records(
        self, run: Run, block: BytesLike, arrival: BlockArrival, remaining_ms: list[int] | None, now: float
    ) -> list[Bundle]:
        """Return a record for each bundle. `remaining_ms` has the lifetimes that the sender reported."""
        (flow, extensions), rows = self.classify_run(run), run.rows
        ids, times = self._compute_ids(run, block, flow, extensions), rows.creation_times
        by_age_block = None if extensions.age_ms is None else flow.lifetime - extensions.age_ms / 1000
        expiries: dict[int, float] = {}
        flows: dict[int, Flow] = {}
        undated = flow._replace(flags=flow.flags | UNDATED)
        for time, reported_ms in dict(zip(times, remaining_ms or repeat(None), strict=False)).items():
            remaining = by_age_block if reported_ms is None else reported_ms / 1000
            expiries[time], is_dated = arrival.compute_expiry(time, flow.lifetime, remaining)
            if not is_dated:
                flows[time] = undated if time else undated._replace(flags=undated.flags | REWRITTEN)
            elif by_age_block is not None:
                flows[time] = undated._replace(
                    age_offset_s=expiries[time] - arrival.get_measured_expiry(by_age_block)
                )
            elif remaining is None and expiries[time] <= now:
                flows[time] = flow._replace(flags=flow.flags | EXPIRED_BY_CLOCK)
        bundle_flows = map(flows.get, times, repeat(flow)) if flows else repeat(flow)
        bundles = list(map(Bundle, ids, rows.sizes, map(expiries.__getitem__, times), bundle_flows))
        primary = run.sample.primary
        return [_convert_to_fragment(bundles[0], primary)] if primary.fragment else bundles

    def _compute_ids(
        self, run: Run, block: BytesLike, flow: Flow, extensions: ExtensionBlockInfo
    ) -> list[int]:
        """Return the internal id of each bundle in `run`."""
        source, rows, is_local = run.sample.primary.source, run.rows, flow.destination == self._node_number
        if is_anonymous(source):
            # Any two nodes may create anonymous bundles with one timestamp (RFC 9171, section 4.2.3).
            timestamps = zip(rows.creation_times, rows.sequences, strict=True)
            view, extents = memoryview(block), zip(rows.payload_starts, rows.sizes, strict=True)
            digests = (blake2b(view[start : start + size]).digest() for start, size in extents)
            return [
                compute_hashed_id((flow[1:3], *identity))
                for identity in zip(timestamps, digests, strict=True)
            ]
        if extensions.origin and 0 < flow.source < 1 << 32 and not max(rows.sequences) >> SEQUENCE_BITS:
            first = get_first_id(flow.source, extensions.origin[0])
            ids = [first | sequence for sequence in rows.sequences]
            return self._incarnations.resolve_native_ids(ids, source, rows) if is_local else ids
        ids = compute_hashed_ids(source, rows)
        return self._incarnations.resolve_hashed_ids(ids, flow.source, rows) if is_local else ids

    def list_public_ids(self, encoded: EncodedBundles) -> list[tuple[str, int, list[int]]]:
        """Return the ids that applications see: runs of source, creation time and sequence numbers."""
        bundles, public_ids, index = encoded.bundles, [], 0
        runs = [list(run) for _, run in groupby(bundles, attrgetter("flow", "expires"))]
        if 8 * len(runs) > len(bundles) or any(
            run[0].flow.flags or is_hashed_id(max([bundle.id for bundle in run])) for run in runs
        ):
            for scanned in self.scanner.scan_bundles(encoded.data):
                source, rows = str(scanned.sample.primary.source), scanned.rows
                timestamps = zip(rows.creation_times, rows.sequences, strict=True)
                for time, group in groupby(timestamps, itemgetter(0)):
                    public_ids.append((source, time, [sequence for _, sequence in group]))
            return public_ids
        # Long runs of dtnd's own bundles: one primary block is read per run, and the ids give the rest.
        for run in runs:
            primary = bp.read_primary(encoded.data, encoded.ends[index - 1] if index else 0)
            sequences = [bundle.id & SEQUENCE_MASK for bundle in run]
            public_ids.append((str(primary.source), primary.creation_time, sequences))
            index += len(run)
        return public_ids
