"""Two hosts made of network namespaces, joined to each other and to nothing else. Needs root.

Their names are as unhelpful as real ones get: alpha's resolves to loopback, and beta's not at all.
"""

import os
import shlex
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


def _run(*command):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    namespace: str
    #: A program that runs its arguments on this host.
    enter: Path

    def __call__(self, *command):
        return [self.enter, *command]

    def run(self, *command):
        return _run(*self(*command))

    def pids(self):
        return list(map(int, _run("ip", "netns", "pids", self.namespace).split()))

    def kill_everything(self):
        """Only what this module's users started can be in the namespace."""
        while pids := self.pids():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def link(self, state):
        _run("ip", "-n", self.namespace, "link", "set", "wire", state)

    def shape(self, rate):
        self.run(
            *f"tc qdisc replace dev wire root tbf rate {rate} burst 256kb latency 50ms".split()
        )


@contextmanager
def two_hosts(folder):
    folder = Path(folder).absolute()
    hosts = [
        Host(name, f"10.77.0.{number}", f"instep-{os.getpid()}-{name}", folder / f"on-{name}")
        for number, name in enumerate(("alpha", "beta"), 1)
    ]
    with ExitStack() as stack:
        for host in hosts:
            _run("ip", "netns", "add", host.namespace)
            stack.callback(_run, "ip", "netns", "delete", host.namespace)
            stack.callback(host.kill_everything)
            names = folder / f"hosts-{host.name}"
            names.write_text("127.0.0.1 localhost\n" + "127.0.1.1 alpha\n" * (host.name == "alpha"))
            mount = f"mount --bind {shlex.quote(str(names))} /etc/hosts"
            inside = f'hostname {host.name} && {mount} && exec "$@"'
            host.enter.write_text(
                f"#!/bin/sh\nexec ip netns exec {host.namespace} unshare --uts "
                f'sh -c {shlex.quote(inside)} - "$@"\n'
            )
            host.enter.chmod(0o755)
        first, second = (host.namespace for host in hosts)
        _run(*f"ip -n {first} link add wire type veth peer wire netns {second}".split())
        for host in hosts:
            _run("ip", "-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "wire")
            _run("ip", "-n", host.namespace, "link", "set", "lo", "up")
            host.link("up")
        yield hosts
