"""Linux's Landlock, by which a process gives up rights for itself and all that it starts. See landlock(7)."""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterable
from enum import IntFlag
from pathlib import Path

# The first version of Landlock's interface that has each. docs/deployment.md gives the kernels.
FILES_ABI, PORTS_ABI, SCOPES_ABI, SOCKETS_ABI = 3, 4, 6, 9

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls
_ASK_VERSION, _PATH_RULE, _PORT_RULE = 1, 1, 2
_CONNECT_TCP, _ABSTRACT_SOCKETS_AND_SIGNALS = 0b10, 0b11
_PR_SET_NO_NEW_PRIVS, _CAPABILITIES_V3, _CAP_DAC_OVERRIDE = 38, 0x20080522, 1
_LIBC = ctypes.CDLL(None, use_errno=True)


class Access(IntFlag):
    EXECUTE = 1 << 0
    WRITE_FILE = 1 << 1
    READ_FILE = 1 << 2
    LIST = 1 << 3
    REMOVE = 1 << 4 | 1 << 5  # folders and files
    MAKE_DEVICE = 1 << 6 | 1 << 11
    MAKE = 1 << 7 | 1 << 8 | 1 << 9 | 1 << 10 | 1 << 12  # folders, files, sockets, FIFOs and links
    MOVE = 1 << 13
    TRUNCATE = 1 << 14
    CONNECT = 1 << 16  # to a Unix socket that a process outside has made. No rule here grants it.

    READ = EXECUTE | READ_FILE | LIST
    WRITE = READ | WRITE_FILE | TRUNCATE | REMOVE | MAKE | MOVE


_OF_FILES = Access.EXECUTE | Access.WRITE_FILE | Access.READ_FILE | Access.TRUNCATE


def abi_version() -> int:
    """0 where Landlock is missing, switched off, or hidden by a container's seccomp profile."""
    try:
        return _call(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0


def restrict(rules: Iterable[tuple[Path, Access]], ports: Iterable[int]) -> None:
    """From now on, only these paths and what is beneath them can be opened, and only these TCP ports connected to."""
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        raise OSError("a thread is running already, which would stay outside")
    abi = abi_version()
    files = Access.WRITE | Access.MAKE_DEVICE | (Access.CONNECT if abi >= SOCKETS_ABI else 0)
    network = _CONNECT_TCP if abi >= PORTS_ABI else 0
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= SCOPES_ABI else 0
    handled = struct.pack("=QQQ", files, network, scopes)
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    try:
        for path, access in rules:
            _allow_path(ruleset, path, access)
        for port in ports if network else ():
            _call(_ADD_RULE, ruleset, _PORT_RULE, struct.pack("=QQ", _CONNECT_TCP, port), 0)
        _checked(_LIBC.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
        _drop_capabilities()
        _call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow_path(ruleset: int, path: Path, access: Access) -> None:
    try:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:  # This machine lacks it, or this user cannot reach it anyway.
        return
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            access &= _OF_FILES
        if access:
            _call(_ADD_RULE, ruleset, _PATH_RULE, struct.pack("=Qi", access, descriptor), 0)
    finally:
        os.close(descriptor)


def _drop_capabilities() -> None:
    """Root's would reach around Landlock, as to other processes' environments. Its access to allowed files stays."""
    header = ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITIES_V3, 0))
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable: the low halves, and then the high ones
    _checked(_LIBC.capget(header, sets))
    kept = sets[0] & 1 << _CAP_DAC_OVERRIDE
    _checked(_LIBC.capset(header, (ctypes.c_uint32 * 6)(kept, kept)))


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    return _checked(_LIBC.syscall(*words))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
