"""A real S3 server on loopback, SeaweedFS, behind a relay that a test can slow down or cut."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import fsspec

from tests.processes import wait_until

BUCKET, KEY, SECRET = "runs", "instep-test", "not-a-secret"
_SERVICES = ("master", "volume", "filer", "s3")


class Relay:
    def __init__(self):
        self._listener, self.target = socket.create_server(("127.0.0.1", 0)), None
        self.port = self._listener.getsockname()[1]
        self.is_away, self.delay, self.dropped = False, 0.0, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self.target))
                for pair in ((near, far), (far, near)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, sink):
        with suppress(OSError), source:
            while data := source.recv(1 << 20):
                if self.is_away:
                    self.dropped += 1
                    break
                time.sleep(self.delay)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def _free_ports(count):
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in listeners]


def _command(folder, ports):
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    identity["actions"] = ["Admin", "Read", "Write", "List"]
    Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
    flags |= {"s3": "true", "s3.config": f"{folder}/s3.json", "s3.port.iceberg": 0}
    flags |= {"master.volumeSizeLimitMB": 256, "volume.max": 100, "volume.minFreeSpace": 0}
    flags |= {f"{name}.localSocket": f"{folder}/{name}.sock" for name in ("filer", "s3")}
    names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    flags |= dict(zip(names, ports, strict=True))
    return [shutil.which("weed"), "server", *(f"-{k}={v}" for k, v in flags.items())]


@contextmanager
def server():
    """Yields the relay. Meanwhile the environment leads every client there, and nowhere else."""
    relay = Relay()  # First, or it might take one of the server's ports.
    ports, before = _free_ports(2 * len(_SERVICES)), dict(os.environ)
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        process = subprocess.Popen(
            _command(folder, ports), stdout=log, stderr=log, cwd=folder, env={}
        )
        relay.target, direct = ports[-2], f"http://127.0.0.1:{ports[-2]}"
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(
            AWS_ACCESS_KEY_ID=KEY,
            AWS_SECRET_ACCESS_KEY=SECRET,
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{relay.port}",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            NO_PROXY="localhost,127.0.0.1",
            no_proxy="localhost,127.0.0.1",
        )

        def is_ready():
            assert process.poll() is None, Path(folder, "log").read_text()
            with suppress(OSError), socket.create_connection(("127.0.0.1", ports[-2])):
                store = fsspec.filesystem("s3", endpoint_url=direct, skip_instance_cache=True)
                store.makedirs(BUCKET, exist_ok=True)
                store.pipe(f"{BUCKET}/ready", b"." * 100_000)
                return True
            return False

        try:
            wait_until(is_ready, 90, pause=0.2)
            yield relay
        finally:
            relay.close()
            process.kill()
            process.wait()
            os.environ.clear()
            os.environ.update(before)
            fsspec.get_filesystem_class("s3").clear_instance_cache()
