"""A pod's ports answer whichever kind of address the cluster gave it."""

import socket
import subprocess
import sys

import pytest

from rayconcile.observe.server import listen

CONNECT = """
import socket, sys
from rayconcile.observe.server import listen
with listen("::", 0) as listener:
    for address in sys.argv[1:]:
        socket.create_connection((address, listener.getsockname()[1]), 5).close()
"""


def test_every_address_means_ipv4_and_ipv6():
    """In a network of its own, since the socket is open to all."""
    private = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("network namespaces need root and iproute2")
    addresses = ["127.0.0.1", *(["::1"] if socket.has_dualstack_ipv6() else [])]
    done = subprocess.run(
        [*private, sys.executable, "-c", CONNECT, *addresses], capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_a_loopback_address_is_bound_alone():
    with listen("127.0.0.1", 0) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"
