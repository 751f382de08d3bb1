"""Haggle and Infocom iMote traces: OBSERVER SEEN FIRST LAST, then two derived columns."""

import re

from dtnd.scenario.formats.contact_file import ContactFile, parse_number
from dtnd.scenario.plan import Window

_DIGITS = re.compile("[0-9]+")


def parse_plan(text: str, file: ContactFile) -> None:
    """Add the sightings in `text` to `file` as bidirectional contacts.

    Raise ValueError for an invalid line.
    """
    file.is_symmetric = True
    link_parameters = file.use_default_rate(), file.use_default_delay(), file.use_default_loss()
    column_count = 0
    for line, fields in file.iter_fields(text):
        if not file.nodes and sum(field.isdecimal() for field in fields) < 3:
            file.add_warning(line, "text before the first sighting is ignored")
            continue
        if len(fields) not in (4, 5, 6) or not _DIGITS.fullmatch("".join(fields[:4])):
            raise ValueError("write 'OBSERVER SEEN FIRST LAST' as integers, separated by spaces or tabs")
        if len(fields) != (column_count := column_count or len(fields)):
            raise ValueError(
                f"has {len(fields)} values, and the first row has {column_count}; fill in the missing value"
            )
        observer, observed = fields[0].lstrip("0") or "0", fields[1].lstrip("0") or "0"
        file.add_nodes(line, observer, observed)
        first, last = parse_number(fields[2], "first time"), parse_number(fields[3], "last time")
        if window := file.apply_min_duration(line, Window(first, last, *link_parameters)):
            file.add_contact(line, observer, observed, window)
