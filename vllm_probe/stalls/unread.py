"""Finds a request that lay unread in its socket, as when an idle API server was suspended.

The loop is watched only while it has work, so nothing else sees that wait.
"""

import socket
import struct
import time
from typing import Any

from vllm_probe.stalls.pause import Pause
from vllm_probe.stalls.suspension import SUSPENDED_FROM_S

# Linux's struct tcp_info, as far as `tcpi_last_data_recv`: the ms since data last arrived.
_TCP_INFO = struct.Struct("52xI")


def unread_request(transport: Any) -> Pause | None:
    """Call it as a request begins. None also where the connection cannot tell."""
    try:
        connection = transport.get_extra_info("socket")
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        seconds = _TCP_INFO.unpack(info)[0] / 1000
    except (AttributeError, OSError, struct.error):
        return None
    if seconds < SUSPENDED_FROM_S:
        return None
    began_us = time.time_ns() // 1000 - round(seconds * 1e6)
    return Pause("event_loop", began_us, seconds, "an unread request", "a request's socket")
