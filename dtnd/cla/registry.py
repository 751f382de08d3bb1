"""Finds the convergence layer adapter for a link's `transport`. Only those in use are imported."""

from pkgutil import resolve_name

from dtnd.cla.base import ConvergenceLayerAdapter, Link

_ADAPTERS = {
    "ltp": "dtnd.cla.ltp:LtpAdapter",
    "tcp": "dtnd.cla.tcpcl.adapter:TcpclAdapter",
    "udp": "dtnd.cla.udp:UdpAdapter",
}
"""By the part of the transport's name before any hyphen."""


def load_adapter_class(transport: str) -> type[ConvergenceLayerAdapter[Link]]:
    adapter_class: type[ConvergenceLayerAdapter[Link]] = resolve_name(_ADAPTERS[transport.partition("-")[0]])
    return adapter_class
