"""Keeps a script that is being verified from changing any file, whatever it calls.

In a mount namespace of this process's own, everything is read-only. Overlays then take the
script's writes, so that it works as usual. Where one cannot be mounted, a write fails.
"""

import ctypes
import os
import re
import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from instep.errors import UsageError

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _WITH_SUBMOUNTS, _PRIVATE, _DETACH = 0x1000, 0x4000, 0x40000, 2
_MOUNT_SETATTR, _HERE, _RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_NO_FILES = (Path("/proc"), Path("/sys"), Path("/dev"))
_libc = ctypes.CDLL(None, use_errno=True)


class Scratch:
    """A folder for all that the runs write, which is removed afterwards."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="instep-verify-")).resolve()
        # Opened outside the namespace, and so still writable.
        self._parent = os.open(self.path.parent, os.O_RDONLY)
        self._is_confined, self._was_writable = False, os.access(".", os.W_OK)

    def confine(self) -> bool:
        """Make all else read-only, for this process and its children. False where that fails."""
        if not (trial := os.fork()):  # A process that fails halfway cannot go back.
            try:
                _confine(self.path)
                os._exit(0)
            finally:
                os._exit(1)
        self._is_confined = not os.waitpid(trial, 0)[1]
        if self._is_confined:
            _confine(self.path)
        return self._is_confined

    @contextmanager
    def overlaid(self) -> Iterator[None]:
        """Within the block the files seem writable. Afterwards they are as they were."""
        here = Path.cwd()
        with ExitStack() as mounted:
            mounted.callback(os.chdir, here)
            if self._is_confined:
                self._overlay(here, mounted)
            os.chdir(here)
            yield

    def _overlay(self, here: Path, undo: ExitStack) -> None:
        def opened(folder: Path) -> str:
            """A name for it that no later mount hides."""
            undo.callback(os.close, number := os.open(folder, os.O_PATH))
            return f"/proc/self/fd/{number}"

        def mount(source: str, target: Path, kind: str, flags: int = 0, options: str = "") -> None:
            _mount(source, target, kind, flags, options)
            undo.callback(_libc.umount2, os.fsencode(target), _DETACH)

        mounts = _mount_points() - {self.path}
        folders = {*_without_mounts(Path("/"), mounts), *_without_mounts(Path("/dev/shm"), mounts)}
        options = "redirect_dir=on"
        if os.geteuid():  # A user's overlay cannot copy another's folder that lies above their own.
            options = "userxattr"
            folders |= {
                each for own in (here, Path.home()) for each in _without_mounts(own, mounts)
            }
        # These must take new files even with mounts inside, which are put back on top.
        needed = {here, self.path.parent, Path.home()} - {Path("/")}
        inside = {each for each in mounts if not needed.isdisjoint(each.parents)}
        folders |= {each for each in needed if any(each in m.parents for m in inside)}
        lower = {folder: opened(folder) for folder in sorted(folders | inside)}
        scratch, memory = opened(self.path), Path(tempfile.mkdtemp(dir=self.path))
        mount("tmpfs", memory, "tmpfs")
        # The disk has more room, but a container's own file system cannot hold an overlay's writes.
        places = opened(Path(tempfile.mkdtemp(dir=self.path))), opened(memory)
        for number, (folder, source) in enumerate(lower.items()):
            if folder in inside:
                with suppress(OSError):
                    mount(source, folder, "", _BIND | _WITH_SUBMOUNTS)
            for place in places if folder in folders else ():
                upper, work = f"{place}/{number}", f"{place}/{number}.work"
                with suppress(OSError):
                    os.mkdir(upper)
                    os.mkdir(work)
                    layers = f"lowerdir={source},upperdir={upper},workdir={work}"
                    mount("overlay", folder, "overlay", options=f"{layers},{options}")
                    break
        mount(scratch, self.path, "", _BIND)
        if self._was_writable and not os.access(here, os.W_OK):
            raise UsageError(
                f"verify cannot lay an overlay over {here}, so the script could write nothing "
                "there. Start it in another folder, or pass --unprotected to let it change files."
            )

    def close(self) -> None:
        if self._is_confined:
            _libc.umount2(os.fsencode(self.path), _DETACH)
        shutil.rmtree(self.path.name, ignore_errors=True, dir_fd=self._parent)
        os.close(self._parent)


def _confine(scratch: Path) -> None:
    user, group = os.geteuid(), os.getegid()
    _succeed(_libc.unshare(_NEW_MOUNTS | (_NEW_USERS if user else 0)))
    if user:
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
    _mount("", Path("/"), "", _PRIVATE | _WITH_SUBMOUNTS)
    _mount(str(scratch), scratch, "", _BIND)
    for path, flags, changes in [
        (b"/", _RECURSIVE, (_READ_ONLY, 0)),
        (b"/proc", 0, (0, _READ_ONLY)),
        (os.fsencode(scratch), 0, (0, _READ_ONLY)),
    ]:
        attributes = struct.pack("4Q", *changes, 0, 0)
        size = ctypes.c_size_t(len(attributes))
        _succeed(_libc.syscall(_MOUNT_SETATTR, _HERE, path, flags, attributes, size))


def _mount(source: str, target: Path, kind: str, flags: int, options: str = "") -> None:
    names = os.fsencode(source), bytes(target), kind.encode()
    _succeed(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()))


def _succeed(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount_points() -> set[Path]:
    listed = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    unescaped = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), p) for p in listed)
    return {Path(os.fsdecode(each)) for each in unescaped}


def _without_mounts(folder: Path, mounts: set[Path]) -> Iterator[Path]:
    """The largest folders in `folder` with no mount inside, which an overlay would hide."""
    with suppress(OSError):
        if folder in _NO_FILES or folder.is_symlink() or not folder.is_dir():
            return
        if not any(folder in each.parents for each in mounts):
            yield folder
            return
        for inner in folder.iterdir():
            yield from _without_mounts(inner, mounts)
