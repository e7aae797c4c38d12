"""Addresses and interfaces. Nothing here trusts what the host's own name resolves to."""

import errno
import ipaddress
import os
import re
import shutil
import socket
import struct
import subprocess
from contextlib import suppress

import psutil

from instep.errors import UsageError

LOOPBACK = "127.0.0.1"
_CREDENTIALS = struct.Struct("3i")


def is_loopback(host: str) -> bool:
    """Whether `host` says loopback in so many words, whatever it resolves to."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def local_address(host: str) -> str:
    """How this host reaches its own socket that listens as `host`."""
    return host if is_loopback(host) else LOOPBACK


def listen(host: str, port: int = 0) -> socket.socket:
    """A listening socket on `host`, or on every interface where that is empty."""
    dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=dual)
    except OSError as error:
        cause = "it is taken" if error.errno == errno.EADDRINUSE else error.strerror
        raise UsageError(
            f"Cannot listen on port {port}: {cause}. Choose another with --master HOST:PORT "
            "or MASTER_PORT."
        ) from None


def listen_as_master(host: str, port: int) -> socket.socket:
    # A name may mean loopback here and a real address to the other hosts.
    return listen(socket.gethostbyname(host) if is_loopback(host) and host != "::1" else "", port)


def route_to(host: str) -> str:
    """This host's address on the way to `host`. No packet is sent."""
    family, _, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def is_own(host: str) -> bool:
    try:
        address = socket.gethostbyname(host)
    except OSError:
        return False
    return is_loopback(address) or any(own.startswith(f"{address}/") for own in my_addresses())


def interface_of(address: str) -> str:
    wanted = LOOPBACK if is_loopback(address) else address
    interfaces = psutil.net_if_addrs()
    return next(name for name in interfaces if any(a.address == wanted for a in interfaces[name]))


def my_addresses() -> list[str]:
    """This host's IPv4 addresses outside loopback, as '10.0.0.1/255.255.255.0'."""
    state = psutil.net_if_stats()
    return [
        f"{entry.address}/{entry.netmask}"
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
        and not is_loopback(entry.address)
        and (name not in state or state[name].isup)
    ]


def choose_address(theirs: list[str], mine: list[str]) -> str:
    """Which of another host's addresses to use: one on a network of ours, if there is one.

    An address that both hosts have, as a container bridge's, would lead back to this host.
    """
    own = [ipaddress.ip_interface(address) for address in mine]
    foreign = [ipaddress.ip_interface(address).ip for address in theirs if address not in mine]
    near = [ip for ip in foreign if any(ip in interface.network for interface in own)]
    return str((near or foreign)[0]) if foreign else LOOPBACK


def peer_process(connection: socket.socket) -> int | None:
    """The process at the other end of a Unix socket, or None if it is another user's."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(raw)
    return int(pid) if user == os.geteuid() else None


def accept_own_user(listener: socket.socket) -> socket.socket:
    """The next connection from this user. An abstract socket has no permissions of its own."""
    while True:
        connection, _ = listener.accept()
        if peer_process(connection) is not None:
            return connection
        connection.close()


def slurm_address(node: str) -> str:
    """A node's name need not be in DNS: Slurm keeps an address of its own for it."""
    with suppress(OSError):
        if not is_loopback(route_to(node)):
            return node
    if shutil.which("scontrol"):
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True)
        if found := re.search(r"NodeAddr=(\S+)", shown.stdout):
            return found[1]
    return node
