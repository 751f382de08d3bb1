import os

import pytest

from dtnd.system.linux import NET_ADMIN, NET_RAW, SYS_ADMIN, has_capabilities


@pytest.fixture
def namespaces():
    """Skip the test unless this process can create network namespaces and TUN devices."""
    if not (has_capabilities(SYS_ADMIN, NET_ADMIN, NET_RAW) and os.path.exists("/dev/net/tun")):
        pytest.skip("requires root and /dev/net/tun")


def pytest_generate_tests(metafunc):
    """Set `shaper_kind` from DTND_SHAPER: "tun" by default, or "netem" on a kernel that has it."""
    if "shaper_kind" in metafunc.fixturenames:
        metafunc.parametrize("shaper_kind", [os.environ.get("DTND_SHAPER", "tun")])
