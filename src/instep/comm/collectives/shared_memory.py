"""Memory that the workers of one host share, and their barrier.

The memory is an anonymous file whose descriptor travels over Unix sockets. It has no name, so
no other user can open it, /dev/shm's size does not limit it, and a killed job leaves nothing.
The same sockets are the barrier: a system call orders memory on every processor, and a dead
worker shows as a closed socket. A worker has one to each that is a power of two away from it.
"""

import ctypes
import mmap
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from instep.comm import network
from instep.errors import MismatchError

# Waking a sleeping core takes longer than most waits for a worker that is in step.
_POLL_SECONDS = 2e-3
_MFD_CLOEXEC = 1
_WORD = 8


def _anonymous_file(size: int) -> int:
    """Asked of the C library, because conda's Python is built without `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor: int = create(b"instep", _MFD_CLOEXEC) if create else -1
    if descriptor < 0:
        raise OSError("memfd_create is missing or refused")
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _distances(size: int) -> list[int]:
    return [1 << power for power in range((size - 1).bit_length())]


class HostMemory:
    """Every member must make the same calls."""

    def __init__(self, index: int, size: int, peers: dict[int, socket.socket], polls: bool) -> None:
        self.index, self.size, self._peers = index, size, peers
        self._poll_seconds = _POLL_SECONDS * polls
        self._rounds = [
            (peers[(index + each) % size], peers[(index - each) % size])
            for each in _distances(size)
        ]

    def allocate(self, size: int) -> mmap.mmap | None:
        """Zeros that all members see. None, on all of them, if the system refuses."""
        files = []
        if self.index:
            source = self.index - (1 << self.index.bit_length() - 1)
            files = socket.recv_fds(self._peers[source], 1, 1)[1]
        else:
            with suppress(OSError):
                files = [_anonymous_file(size)]
        for distance in _distances(self.size):
            if self.index < distance < self.size - self.index:
                socket.send_fds(self._peers[self.index + distance], [b"."], files)
        if not files:
            return None
        with open(files[0], "r+b", buffering=0) as file:
            return mmap.mmap(file.fileno(), 0)

    def barrier(self, size: int) -> None:
        """The dissemination barrier (Hensgen et al., 1988). `size` must be equal on all."""
        word = size.to_bytes(_WORD)
        for ahead, behind in self._rounds:
            ahead.send(word)
            deadline = time.perf_counter() + self._poll_seconds
            while True:
                flags = socket.MSG_DONTWAIT if time.perf_counter() < deadline else 0
                try:
                    heard = behind.recv(_WORD, flags)
                    break
                except BlockingIOError:
                    os.sched_yield()
            if not heard:
                raise ConnectionResetError("Another worker of this host has ended.")
            if heard != word:
                raise MismatchError(
                    "The workers are exchanging different tensors. Every worker must step the "
                    "same trainers and optimizers, in the same order."
                )


def connect(
    name: str, index: int, size: int, all_agree: Callable[[bool], bool], polls: bool
) -> HostMemory | None:
    """`name` is the same on the members, and new. None, on all, if one cannot take part."""
    others = {(index + sign * each) % size for each in _distances(size) for sign in (1, -1)}
    earlier, peers = [each for each in others if each < index], {}
    with socket.socket(socket.AF_UNIX) as listener:
        listens = False
        with suppress(OSError):
            listener.bind(f"\0{name}-{index}")
            listener.listen(len(others))
            listens = True
        for other in earlier if all_agree(listens) else ():
            peer = socket.socket(socket.AF_UNIX)
            if peer.connect_ex(f"\0{name}-{other}") == 0 and network.peer_process(peer) is not None:
                peer.send(index.to_bytes(_WORD))
                peers[other] = peer
        if not all_agree(listens and len(peers) == len(earlier)):
            return None
        while len(peers) < len(others):
            peer = network.accept_own_user(listener)
            peers[int.from_bytes(peer.recv(_WORD))] = peer
    return HostMemory(index, size, peers, polls)
