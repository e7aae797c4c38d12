"""Optional dependencies, whose lowest versions are in the package's own metadata."""

from functools import cache
from importlib import metadata

from packaging.requirements import Requirement

from instep.errors import UsageError


@cache
def require_recent(package: str) -> None:
    """Refuse an installed version that is older than instep's extras ask for."""
    try:
        wanted, found = (
            map(Requirement, metadata.requires("instep") or ()),
            metadata.version(package),
        )
    except metadata.PackageNotFoundError:
        return
    for each in wanted:
        if each.name == package and not each.specifier.contains(found, prereleases=True):
            raise UsageError(
                f"{package} {found} is too old. Run: pip install '{package}{each.specifier}'"
            )
