"""Runs a command in a network of its own, which has only loopback.

Ray's defaults reach for the network: usage statistics, and address and cloud detection.

Usage: python tests/private_network.py COMMAND...
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

UNSHARE = ["unshare", *["--map-root-user"] * bool(os.geteuid()), "--net"]
QUIET_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
SET_FLAGS, UP = 0x8914, 1


def why_not():
    """Returns why no such network can be made here, or `None` if one can."""
    try:
        done = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return (done.stderr.strip() or "unshare failed") if done.returncode else None


def is_inside():
    return os.environ.get("PRIVATE_NETWORK") == "1"


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        os.execvp("unshare", [*UNSHARE, sys.executable, __file__, "--inside", *sys.argv[1:]])
    with socket.socket() as control:
        fcntl.ioctl(control, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execvpe(sys.argv[2], sys.argv[2:], {**os.environ, **QUIET_RAY, "PRIVATE_NETWORK": "1"})
