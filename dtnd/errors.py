"""The errors that invalid input causes: a user's input, or bytes from a peer."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """An error that the user can fix. The message names the location, the cause and the remedy."""


class DecodeError(ValueError):
    """Received or stored bytes violate their format."""


def format_suggestion(unknown_name: str, known_names: Iterable[str]) -> str:
    """Return the hint for an unknown name: the closest match in `known_names`, or else the first 24."""
    names = {name.lower(): name for name in known_names}
    if matches := get_close_matches(unknown_name.lower(), names, n=1):
        return f"did you mean '{names[matches[0]]}'?"
    choices = list(names.values())
    return "choose from " + ", ".join(choices[:24]) + (", ..." if len(choices) > 24 else "")
