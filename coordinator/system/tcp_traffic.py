"""Tells a long transfer from a stuck one, by what the kernel has counted."""

import contextlib
import ctypes
import os
import socket
import struct

#: `tcpi_bytes_acked` and `tcpi_bytes_received` in Linux's `struct tcp_info`.
_COUNTS = struct.Struct("=120xQQ")
_libc = ctypes.PyDLL(None)  # Keeps the GIL: winning it back for each socket would take far longer.


def tcp_bytes() -> int:
    """The bytes that this process's open TCP connections have sent and received."""
    total = 0
    # A `socket` object would change the descriptor's flags under its owner.
    buffer = ctypes.create_string_buffer(_COUNTS.size)
    with contextlib.suppress(OSError):
        for name in os.listdir("/proc/self/fd"):
            size = ctypes.c_uint(_COUNTS.size)
            option = int(socket.IPPROTO_TCP), int(socket.TCP_INFO)
            failed = _libc.getsockopt(int(name), *option, buffer, ctypes.byref(size))
            if not failed and size.value == _COUNTS.size:
                total += sum(_COUNTS.unpack(buffer.raw))
    return total
