"""State shared by the plan writers, including a count of what the target format cannot represent."""

import math
from collections import Counter, defaultdict
from itertools import count

from dtnd.errors import UserError
from dtnd.scenario.formats.contact_file import ContactFile, get_natural_sort_key
from dtnd.scenario.plan import Pair, Window


class Export:
    """The usable contacts of `file`, and the information that is lost in writing them."""

    def __init__(self, file: ContactFile, until: float | None) -> None:
        self.file = file
        self.tracks = file.get_usable_tracks()
        self.until = until or file.last_time
        """The end time, in seconds, of links that never close, for formats that require an end."""
        self.losses: Counter[str] = Counter()
        """How often each kind of information was lost, by description."""
        if file.repeat:
            self.record_loss(f"repetition: one period of {file.repeat:g} s is written")
        if file.messages:
            self.record_loss("messages: they are omitted")
        if file.ignored_lines:
            self.losses["contacts with no capacity: they are omitted"] = len(file.ignored_lines)
        if file.nodes.keys() - {end for key in self.tracks for end in key[:2]}:
            self.record_loss("nodes with no contact: they are omitted")

    def record_loss(self, description: str) -> None:
        self.losses[description] += 1

    def _assign_node_numbers(self) -> dict[str, int]:
        """Return an ipn number for each node name: the file's own, or else the lowest unused."""
        used_numbers = set(self.file.ids.values())
        free_numbers = (number for number in count(1) if number not in used_numbers)
        ids = {
            name: self.file.ids.get(name) or next(free_numbers)
            for name in sorted(self.file.nodes, key=get_natural_sort_key)
        }
        if renamed := [f"{name} is {number}" for name, number in ids.items() if name != str(number)]:
            self.record_loss(f"node names: {', '.join(renamed[:20])}{', ...' * (len(renamed) > 20)}")
        return ids

    def build_integer_plan(self) -> tuple[dict[str, int], dict[Pair, list[Window]]]:
        """Return the ipn number of each node name, and the rounded windows of each direction.

        This is for formats with numbered nodes, integer times and no link labels.
        """
        ids = self._assign_node_numbers()
        if any(label for _, _, label in self.tracks):
            self.record_loss("link types: they are omitted")
        directions: dict[Pair, list[Window]] = defaultdict(list)
        for (sender, receiver, _), windows in self.tracks.items():
            directions[ids[sender], ids[receiver]] += self._round_windows(windows)
        return ids, directions

    def _round_windows(self, windows: list[Window]) -> list[Window]:
        """Return `windows` with integer times, finite ends and no packet loss, recording what that loses."""
        rounded = []
        for start, end, rate, delay, loss in windows:
            if end == math.inf:
                if not self.until:
                    raise UserError(f"{self.file.name}: its links never close; give an end with --until")
                self.record_loss(f"links that never close: they end at {self.until:.0f} s")
                end = self.until
            if loss == 1:
                self.record_loss("total loss: such contacts are omitted")
                continue
            if loss:
                self.record_loss("packet loss: it is omitted")
            if start % 1 or end % 1:
                self.record_loss("fractions of a second: starts and ends are rounded")
            if delay % 1:
                self.record_loss("fractions of a second: delays are rounded")
            if round(start) < round(end):
                rounded.append(Window(round(start), round(end), rate, round(delay)))
            else:
                self.record_loss("contacts that round to zero length: they are omitted")
        return rounded
