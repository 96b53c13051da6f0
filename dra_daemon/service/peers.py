"""Who is at the other end of a Unix socket, by the kernel's word."""

import pwd
import socket
import struct
from typing import Any, NamedTuple


class Peer(NamedTuple):
    uid: int
    pid: int

    def describe(self, sudo_user: str | None) -> str:
        try:
            name = pwd.getpwuid(self.uid).pw_name
        except KeyError:
            name = f"uid {self.uid}"
        return f"{sudo_user} (as {name})" if sudo_user and sudo_user != name else name


def peer_of(connection: socket.socket) -> Peer:
    if hasattr(socket, "SO_PEERCRED"):
        layout = struct.Struct("iII")
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
        pid, uid, _gid = layout.unpack(credentials)
        return Peer(uid, pid)

    import ctypes

    return solaris_peer(ctypes.CDLL(None, use_errno=True), connection.fileno())


def solaris_peer(libc: Any, descriptor: int) -> Peer:
    """See getpeerucred(3C). A field that is unavailable reads as -1, which is nobody."""
    import ctypes

    credentials = ctypes.c_void_p()
    if libc.getpeerucred(descriptor, ctypes.byref(credentials)) != 0:
        raise OSError(ctypes.get_errno(), "getpeerucred failed")
    try:
        return Peer(libc.ucred_geteuid(credentials), libc.ucred_getpid(credentials))
    finally:
        libc.ucred_free(credentials)
