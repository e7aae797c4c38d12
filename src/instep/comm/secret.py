"""The secret by which a job's workers know each other, which the user need not set."""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from instep.topology.variables import Environment

VARIABLE = "INSTEP_SECRET"
SIGNATURE_BYTES = 32
# Open MPI draws this anew for each job.
_FROM_LAUNCHERS = (VARIABLE, "OMPI_MCA_orte_precondition_transports")
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "panfs", "weka", "dvs", "cifs")


@dataclass(frozen=True)
class Secret:
    key: bytes = field(repr=False)
    #: Every worker is known to have it, so whoever lacks it is a stranger.
    is_required: bool = False

    def sign(self, data: bytes | memoryview) -> bytes:
        return hmac.digest(self.key, data, "sha256")

    def has_signed(self, data: bytes | memoryview, signature: bytes) -> bool:
        return hmac.compare_digest(self.sign(data), signature)

    def only_for(self, purpose: str) -> "Secret":
        """What is signed for one purpose, or one job, is of no use for another."""
        return Secret(self.sign(purpose.encode()), self.is_required)


def find_secret(env: Environment, one_host: bool) -> Secret:
    """The launcher's, or else the user's own, which hosts have in common if they share a home."""
    if given := next(filter(None, map(env.get, _FROM_LAUNCHERS)), None):
        return Secret(os.fsencode(given), is_required=True)
    for place, name in (
        (Path.home, ".cache/instep"),
        (tempfile.gettempdir, f"instep-{os.geteuid()}"),
    ):
        with suppress(OSError, RuntimeError):  # A container may have neither.
            folder = Path(place(), name)
            return Secret(_read_or_make(folder / "secret"), one_host or _is_on_the_network(folder))
    return Secret(secrets.token_bytes())


def _read_or_make(path: Path) -> bytes:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        # Of the workers that start together, the first to link its file wins.
        with tempfile.NamedTemporaryFile(dir=path.parent) as new, suppress(FileExistsError):
            new.write(secrets.token_hex().encode())
            new.flush()
            os.fsync(new.fileno())
            os.link(new.name, path)
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise PermissionError(f"{path} is not this user's alone")
        if not status.st_size:
            raise PermissionError(f"{path} is empty")
        return file.read()


def _is_on_the_network(folder: Path) -> bool:
    real = folder.resolve()
    above = [each for each in psutil.disk_partitions(True) if real.is_relative_to(each.mountpoint)]
    innermost = max(reversed(above), key=lambda each: len(each.mountpoint), default=None)
    return innermost is not None and innermost.fstype.startswith(_NETWORK_FILE_SYSTEMS)
