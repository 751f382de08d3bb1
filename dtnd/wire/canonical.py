"""The canonical text from which stored ids and checksums are computed.

Stores of format 1 hold hashes of this text, so it must not change when a class or a field is renamed.
"""

from dtnd.wire.eid import Ipn


def encode_canonical(value: object) -> str:
    """Return the text of a scalar, an endpoint ID, or a tuple or list of those. Raise TypeError otherwise."""
    if type(value) in (int, str, bytes, float) or value is None:
        # The Python literal of a built-in type, which no class of dtnd affects.
        return repr(value)
    if isinstance(value, Ipn):
        return "Ipn(node={:d}, service={:d})".format(*value)
    if type(value) is tuple:
        return f"({', '.join(map(encode_canonical, value))}{',' * (len(value) == 1)})"
    if type(value) is list:
        return f"[{', '.join(map(encode_canonical, value))}]"
    raise TypeError(f"a value of type {type(value).__name__} has no canonical encoding")
