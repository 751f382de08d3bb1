"""Street maps: WKT parsing, random generation and shortest-path search."""

import cmath
import heapq
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from random import Random

from dtnd.errors import UserError
from dtnd.scenario.text import read_text

MAX_MAP_POINTS = 500_000
_BLOCK_METRES = 200.0
"""The side length of a generated block."""
_SHAPE = re.compile(r"\b([a-z]+)(?:\s+(?:zm|z|m))?\s*\(", re.IGNORECASE)
_INNERMOST = re.compile(r"\(([^()]*)\)")

Street = tuple[complex, complex]


def _parse_point(text: str) -> complex:
    values = text.split()
    if not 2 <= len(values) <= 4 or not cmath.isfinite(point := complex(float(values[0]), float(values[1]))):
        raise ValueError
    return point


def read_wkt(path: Path, warnings: list[str]) -> Iterator[Street]:
    """Yield the line segments of a WKT file. Other geometry types add an entry to `warnings`."""
    text = read_text(path)
    if text.count(",") > MAX_MAP_POINTS or text.count("(") > MAX_MAP_POINTS:
        raise UserError(f"{path}: a map may have at most {MAX_MAP_POINTS:,} points; crop it")
    shapes, ignored_kinds = list(_SHAPE.finditer(text)), set()
    for shape, end in zip(shapes, [shape.start() for shape in shapes[1:]] + [len(text)], strict=False):
        kind, body = shape[1].upper(), text[shape.end() - 1 : end]
        if kind not in ("LINESTRING", "MULTILINESTRING"):
            ignored_kinds.add(kind[:30])
            continue
        try:
            if body.count("(") > body.count(")"):
                raise ValueError
            for line in _INNERMOST.findall(body):
                if len(points := [_parse_point(part) for part in line.split(",")]) < 2:
                    raise ValueError
                yield from pairwise(points)
        except ValueError:
            line_number = text.count("\n", 0, shape.start()) + 1
            raise UserError(
                f"{path}: line {line_number}: cannot read this {kind}; "
                "write LINESTRING (0 0, 10.5 0, 10.5 20)"
            ) from None
    if ignored_kinds := ignored_kinds - {"GEOMETRYCOLLECTION"}:
        warnings.append(
            f"{path}: shapes other than lines are ignored: {', '.join(sorted(ignored_kinds)[:5])}"
        )


def generate_streets(width: float, height: float, random: Random) -> Iterator[Street]:
    """Yield the streets of a jittered grid, `width` by `height` metres. A fifth of inner ones are omitted."""
    column_count, row_count = max(1, round(width / _BLOCK_METRES)), max(1, round(height / _BLOCK_METRES))
    if column_count * row_count > MAX_MAP_POINTS:
        raise ValueError("the area is too large for a generated map; the limit is 140 km square")

    def draw_coordinate(index: int, count: int, length: float) -> float:
        return (index + (random.uniform(-0.3, 0.3) if 0 < index < count else 0)) * length / count

    corners = {
        (x, y): complex(draw_coordinate(x, column_count, width), draw_coordinate(y, row_count, height))
        for x in range(column_count + 1)
        for y in range(row_count + 1)
    }
    for (x, y), corner in corners.items():
        for adjacent, is_on_border in (
            ((x + 1, y), y in (0, row_count)),
            ((x, y + 1), x in (0, column_count)),
        ):
            if adjacent in corners and (is_on_border or random.random() < 0.8):
                yield corner, corners[adjacent]


class StreetMap:
    """A street graph in which equal coordinates form a junction."""

    def __init__(self, streets: Iterable[Street]) -> None:
        index_by_position: dict[complex, int] = {}
        self.adjacency: dict[int, list[tuple[int, float]]] = defaultdict(list)
        for a, b in streets:
            if a != b:
                i, j = (
                    index_by_position.setdefault(a, len(index_by_position)),
                    index_by_position.setdefault(b, len(index_by_position)),
                )
                self.adjacency[i].append((j, abs(a - b)))
                self.adjacency[j].append((i, abs(a - b)))
        self.positions = list(index_by_position)
        self.connected: list[int] = max(self._iter_components(), key=len, default=[])
        """The indexes, in `positions`, of the largest connected component."""

    def _iter_components(self) -> Iterator[list[int]]:
        """Yield the point indexes of each connected component."""
        visited = set()
        for first in range(len(self.positions)):
            if first not in visited:
                visited.add(first)
                component = [first]
                for point in component:
                    unvisited = sorted({other for other, _ in self.adjacency[point]} - visited)
                    visited.update(unvisited)
                    component += unvisited
                yield component

    def find_shortest_path(self, origin: int, destination: int) -> list[complex]:
        """Return the positions along the shortest path between two connected point indexes, using A*."""
        positions, target = self.positions, self.positions[destination]
        lengths, predecessors, heap = {origin: 0.0}, {}, [(0.0, 0.0, origin)]
        while heap[0][2] != destination:
            _, length, point = heapq.heappop(heap)
            if length > lengths[point]:
                continue
            for other, street_length in self.adjacency[point]:
                if (total := length + street_length) < lengths.get(other, math.inf):
                    lengths[other], predecessors[other] = total, point
                    heapq.heappush(heap, (total + abs(positions[other] - target), total, other))
        path = [destination]
        while path[-1] != origin:
            path.append(predecessors[path[-1]])
        return [positions[point] for point in reversed(path)]
