"""The store for the rendezvous: finding it under each launcher, serving it, and waiting for it."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from torch.distributed import TCPStore

from instep.comm import network
from instep.comm.watchdog.diagnosis import warning_time
from instep.errors import UsageError, WorkerError, notice
from instep.topology.hardware import LINUX, allow_descriptors
from instep.topology.launchers import Topology, mpi_world
from instep.topology.variables import Address

_NAME_NO_MASTER = ("openmpi", "mpich", "srun", "pals", "pmix")


@dataclass(frozen=True)
class Master:
    address: Address
    #: Where this worker has to serve the store itself, the socket to serve it on.
    listener: socket.socket | None = None


def find_master(topology: Topology, timeout: float) -> Master:
    given = topology.master
    if given is not None and topology.store_is_served:
        return Master(Address(network.LOOPBACK, given.port) if _is_here(topology) else given)
    if topology.launcher in _NAME_NO_MASTER and topology.one_host and LINUX:
        return _through_local_socket(topology, timeout)
    if given is None:
        return _through_mpi(topology)
    if topology.rank == 0:
        host = network.LOOPBACK if topology.one_host else given.host
        listener = network.listen_as_master(host, given.port)
        return Master(Address(network.local_address(host), given.port), listener)
    if _is_here(topology):
        return Master(Address(network.LOOPBACK, given.port))
    if topology.launcher == "srun":
        return Master(Address(network.slurm_address(given.host), given.port))
    return Master(given)


def _is_here(topology: Topology) -> bool:
    """Whether the master is known to be on this host, so that its name need not resolve."""
    assert topology.master is not None
    if network.is_loopback(topology.master.host):
        return False
    return topology.one_host or (topology.launcher == "srun" and topology.host_index == 0)


def _through_local_socket(topology: Topology, timeout: float) -> Master:
    """Worker 0 takes any free port, and sends it over a Unix socket named after the job."""
    name = f"\0instep-{os.geteuid()}-{topology.job or _mpich_proxy()}"[:100]
    if topology.rank == 0:
        listener = network.listen(network.LOOPBACK)
        port = listener.getsockname()[1]
        local = socket.socket(socket.AF_UNIX)
        local.bind(name)
        local.listen(topology.size)

        def send_port() -> None:
            with local:
                for _ in range(topology.size - 1):
                    with network.accept_own_user(local) as worker:
                        worker.sendall(str(port).encode())

        threading.Thread(target=send_port, daemon=True).start()
        return Master(Address(network.LOOPBACK, port), listener)
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as local:
            if local.connect_ex(name) == 0 and network.peer_process(local) is not None:
                return Master(Address(network.LOOPBACK, int(local.recv(16))))
        time.sleep(0.02)
    raise WorkerError(f"Worker 0 did not call instep.init() within {timeout:g} s.")


def _mpich_proxy() -> int | None:
    """MPICH names no job, but its proxy made each worker's socket, through any wrapper script."""
    with suppress(KeyError, OSError):
        return network.peer_process(socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))))
    return os.getppid()


def _through_mpi(topology: Topology) -> Master:
    if (world := mpi_world()) is None:
        raise UsageError(
            "Under mpirun on several hosts the workers need worker 0's address. Install mpi4py "
            "(the extra `mpi`), or pass MASTER_ADDR and MASTER_PORT to every worker."
        )
    if world.size != topology.size:
        version = import_module("mpi4py.MPI").Get_library_version()
        library = version.splitlines()[0].split(",")[0].strip("\0 ")
        raise UsageError(
            f"The launcher ({topology.launcher}) started {topology.size} workers, but mpi4py's "
            f"library ({library}) sees {world.size}: they are different MPIs. Use that "
            "library's own mpirun, or pass MASTER_ADDR and MASTER_PORT to every worker."
        )
    mine = network.my_addresses()
    listener = None
    if topology.rank == 0:
        listener = network.listen(network.LOOPBACK if topology.one_host else "")
    theirs, port = world.bcast(listener and (mine, listener.getsockname()[1]))
    return Master(Address(network.choose_address(theirs, mine), port), listener)


def serve(listener: socket.socket, clients: int) -> TCPStore:
    """Left to make its own socket, the store would listen on every interface."""
    allow_descriptors(clients)
    host, port = listener.getsockname()[:2]
    host, file = network.local_address(host), listener.detach()
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=file)


class Retry:
    """Paces a polling loop, prints once what it waits for, and raises at the timeout."""

    def __init__(self, timeout: float, prints: bool) -> None:
        self._start, self._timeout, self._prints = time.monotonic(), timeout, prints

    def wait(self, problem: Callable[[], str]) -> None:
        waited = time.monotonic() - self._start
        if waited > self._timeout:
            raise WorkerError(f"The workers did not meet within {self._timeout:g} s: {problem()}")
        if self._prints and waited > warning_time(self._timeout):
            self._prints = False
            notice(f"still waiting to start after {waited:.0f} s: {problem()}")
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
        retry.wait(partial(str, problem))
