"""Serving torch's store on a socket of our own, and waiting for someone else's."""

import socket
import time

from torch.distributed import TCPStore

from instep.comm import network
from instep.comm.diagnosis import warning_time
from instep.errors import WorkerError, notice
from instep.topology import Address


def serve(listener: socket.socket) -> TCPStore:
    """Left to make its own socket, the store would listen on every interface."""
    host, port = listener.getsockname()[:2]
    return TCPStore(
        host if network.is_loopback(host) else network.LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


class Retry:
    """Paces a polling loop, prints once what it waits for, and raises at the timeout."""

    def __init__(self, timeout: float, prints: bool) -> None:
        self._start, self._timeout, self._prints = time.monotonic(), timeout, prints

    def wait(self, problem: str) -> None:
        waited = time.monotonic() - self._start
        if waited > self._timeout:
            raise WorkerError(f"The workers did not meet within {self._timeout:g} s: {problem}")
        if self._prints and waited > warning_time(self._timeout):
            self._prints = False
            notice(f"still waiting to start after {waited:.0f} s: {problem}")
        time.sleep(min(0.2, 0.001 + waited / 20))


def wait_for_master(master: Address, retry: Retry) -> tuple[str, str]:
    """Wait until the master's port answers, and return the addresses of both ends.

    torch's own client would retry in silence, and then report a timeout with no cause.
    """
    while True:
        try:
            with socket.create_connection(master, timeout=3) as probe:
                return probe.getsockname()[0], probe.getpeername()[0]
        except socket.gaierror:
            problem = f"the name {master.host!r} does not resolve here. Give the master's address."
        except ConnectionRefusedError:
            problem = (
                f"worker 0 is missing: nothing listens at {master}. Start the first host "
                "(-nr 0), and give every host the same master."
            )
        except OSError as error:
            problem = f"{master} cannot be reached ({error}). Check the address and any firewall."
        retry.wait(problem)
