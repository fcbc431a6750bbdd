"""Who is at the other end of a loopback connection. A server without keys serves only the user who started it."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Literal

import psutil

Address = tuple[str, int]
Peer = Literal["own user", "other user", "proxy", "unknown"]

# These pass requests on without adding a header that says so, unless they are told to.
_SILENT_PROXIES = ("nginx", "openresty", "haproxy", "socat")

# From Linux's sock_diag(7): struct nlmsghdr, inet_diag_req_v2 and inet_diag_msg.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _TCP_LISTEN = 4, 20, 1, 10
_ANY = 0xFFFFFFFF  # any state, and no cookie
_HEADER = struct.Struct("=IHH8x")  # length, type, flags
_REQUEST = struct.Struct("=BB2xI2s2s16s16s4xII")  # family, protocol, states, two ports, two addresses, cookie
_ANSWER = struct.Struct("=xB62xII")  # state, uid, inode


def identify_peer(client: Address, server: Address) -> Peer:
    """Linux names a socket's owner. Elsewhere, the socket is looked for among this user's processes."""
    found = _ask_kernel(client, server)
    if found is None:
        for process, name in _own_processes():
            if _holds(process, client, server):
                return "proxy" if name in _SILENT_PROXIES else "own user"
        return "unknown"
    uid, inode = found
    if not inode:  # The client has closed the socket, and the kernel reports what is left of it as root's.
        return "unknown"
    if uid != os.geteuid():
        return "other user"
    return "proxy" if _is_from_proxy(client, server, inode) else "own user"


def _ask_kernel(client: Address, server: Address) -> tuple[int, int] | None:
    """The uid and inode of the client's socket. This is one lookup, where /proc/net/tcp lists every socket."""
    if not hasattr(socket, "AF_NETLINK"):
        return None
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    try:
        ports = [port.to_bytes(2, "big") for _, port in (client, server)]
        hosts = [socket.inet_pton(family, host) for host, _ in (client, server)]
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY, *ports, *hosts, _ANY, _ANY)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.settimeout(5)
            kernel.connect((0, 0))
            kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request)
            answer = kernel.recv(8192)
    except OSError:
        return None
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # If the connection is gone, the kernel answers with whatever listens on the client's port.
    return None if state == _TCP_LISTEN else (uid, inode)


@lru_cache(maxsize=1024)
def _is_from_proxy(client: Address, server: Address, inode: int) -> bool:
    """The inode is the cache's key, so that processes are listed once for a connection, not for each request."""
    proxies = (process for process, name in _own_processes() if name in _SILENT_PROXIES)
    return any(_holds(process, client, server) for process in proxies)


def _own_processes() -> Iterator[tuple[psutil.Process, str]]:
    """With their names. Newest first, as a client usually is."""
    for pid in reversed(psutil.pids()):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.uids().effective == os.geteuid():
                yield process, process.name()


def _holds(process: psutil.Process, client: Address, server: Address) -> bool:
    try:
        connections = process.net_connections("tcp")
    except psutil.Error:
        return False
    return any(each.raddr and (_plain(each.laddr), _plain(each.raddr)) == (client, server) for each in connections)


def _plain(address: Address) -> Address:
    """An IPv6 socket that talks to 127.0.0.1 calls it ::ffff:127.0.0.1."""
    return address[0].removeprefix("::ffff:"), address[1]
