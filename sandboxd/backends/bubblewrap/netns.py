"""Prepares a sandbox's network namespace, in the mounter. It keeps only loopback: no packet can leave it.

Every address is made local, so a connection to any of them is refused at once by a TCP reset, which a raw socket then
reports to the daemon. That is how an attempt on a bare address becomes an observed denial.
"""

import contextlib
import ctypes
import errno
import os
import socket
import struct

_NEW_ROUTE, _NEW_RULE, _DELETE_RULE = 24, 32, 33
_REQUEST_ACK, _CREATE = 0x5, 0x400
_LOCAL_TABLE, _LOCAL_ROUTE, _HOST_SCOPE, _STATIC = 255, 2, 254, 4
_TO_TABLE, _UNREACHABLE = 1, 7
_DESTINATION, _DEVICE, _PRIORITY, _SOURCE_HINT, _PROTOCOL = 1, 4, 6, 7, 22
_SO_ATTACH_FILTER = 26
_LOOPBACK: dict[int, tuple[str, int]] = {socket.AF_INET: ("127.0.0.1", 8), socket.AF_INET6: ("::1", 128)}


def prepare() -> list[socket.socket]:
    """Returns the resolver's UDP and TCP sockets, and then the raw ones."""
    with contextlib.suppress(OSError), open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "w") as setting:
        setting.write("0")  # a server inside may use port 80
    sockets = [socket.socket(socket.AF_INET, kind) for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM)]
    for server in sockets:
        server.bind(("127.0.0.1", 53))
    sockets[1].listen()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
        for family in _LOOPBACK:
            try:
                sockets.append(_reset_watcher(family))
                _make_all_local(netlink, family)
            except OSError:
                if family == socket.AF_INET:  # a kernel may have IPv6 turned off
                    raise
    return sockets


def _make_all_local(netlink: socket.socket, family: int) -> None:
    def send(kind: int, header: tuple[int, ...], attributes: dict[int, bytes]) -> None:
        body = struct.pack("=8BI", family, *header, 0)
        for key, value in attributes.items():
            body += struct.pack("=HH", 4 + len(value), key) + value + bytes(-len(value) % 4)
        flags = _REQUEST_ACK | (0 if kind == _DELETE_RULE else _CREATE)
        netlink.send(struct.pack("=IHHII", 16 + len(body), kind, flags, 0, 0) + body)
        if failure := -struct.unpack_from("=i", netlink.recv(4096), 16)[0]:
            raise OSError(failure, os.strerror(failure))

    def rule(kind: int, priority: int, action: int, attributes: dict[int, bytes], prefix: int = 0) -> None:
        table = _LOCAL_TABLE if action == _TO_TABLE else 0
        send(kind, (prefix, 0, 0, table, 0, 0, action), {_PRIORITY: struct.pack("=I", priority), **attributes})

    text, prefix = _LOOPBACK[family]
    loopback, udp = socket.inet_pton(family, text), {_PROTOCOL: bytes([socket.IPPROTO_UDP])}
    route = {_DEVICE: struct.pack("=I", socket.if_nametoindex("lo")), _SOURCE_HINT: loopback}
    send(_NEW_ROUTE, (0, 0, 0, _LOCAL_TABLE, _STATIC, _HOST_SCOPE, _LOCAL_ROUTE), route)
    # UDP has no reset, so a sender would wait for an answer. These make sending fail instead.
    try:
        rule(_NEW_RULE, 1, _TO_TABLE, {_DESTINATION: loopback}, prefix)
        rule(_NEW_RULE, 2, _UNREACHABLE, udp)
        rule(_NEW_RULE, 3, _TO_TABLE, {})
        rule(_DELETE_RULE, 0, _TO_TABLE, {})
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EAFNOSUPPORT):  # a kernel without routing rules
            raise


def _reset_watcher(family: int) -> socket.socket:
    """Receives only the resets that refuse a connection: RST and ACK set, and sequence number 0."""
    tcp = 20 if family == socket.AF_INET else 0  # a raw IPv6 socket does not see the IP header
    load_byte, load_word, jump_if_equal, accept_bytes = 0x30, 0x20, 0x15, 0x06
    program = [
        (load_byte, 0, 0, tcp + 13),
        (jump_if_equal, 0, 3, 0x14),
        (load_word, 0, 0, tcp + 4),
        (jump_if_equal, 0, 1, 0),
        (accept_bytes, 0, 0, tcp + 2),
        (accept_bytes, 0, 0, 0),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *line) for line in program))
    watcher = socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_TCP)
    watcher.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))
    return watcher


def read_reset(watcher: socket.socket) -> tuple[str, int]:
    """The address and port that a connection was refused at. The filter has cut the packet after that port."""
    packet, source = watcher.recvfrom(64)
    return source[0], int.from_bytes(packet[-2:])
