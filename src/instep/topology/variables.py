"""Reading a launcher's variables, with errors that name them."""

from collections.abc import Mapping
from typing import NamedTuple

from instep.errors import UsageError

Environment = Mapping[str, str]


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise UsageError(f"{text!r} is not HOST:PORT, as in node1:29500.")
        return cls(host.strip("[]"), int(port))


def text(env: Environment, name: str) -> str:
    if name not in env:
        raise UsageError(f"The launcher's other variables are set, but {name} is not. Pass it on.")
    return env[name]


def number(env: Environment, name: str) -> int:
    value = text(env, name).strip()
    if not value.isdecimal():
        raise UsageError(f"{name} is {value!r}. Set it to a whole number, or unset it.")
    return int(value)


def optional_number(env: Environment, *names: str) -> int | None:
    """Of the first that is set."""
    return next((number(env, name) for name in names if env.get(name)), None)


def given_master(env: Environment) -> Address | None:
    if not env.get("MASTER_ADDR") or not env.get("MASTER_PORT"):
        return None
    return Address(env["MASTER_ADDR"].strip("[]"), number(env, "MASTER_PORT"))


def parse_hosts(name: str, value: str) -> tuple[int, int]:
    """The least and the most hosts."""
    least, colon, most = value.strip().partition(":")
    most = most if colon else least
    if not (least.isdecimal() and most.isdecimal() and 1 <= int(least) <= int(most)):
        raise UsageError(
            f"{name} takes a number of hosts or MIN:MAX, as in 2 or 1:4, not {value!r}."
        )
    return int(least), int(most)
