"""Emulators of Azure's and Google's stores on loopback, to which alone clients are led."""

import os
import shutil
import socket
import subprocess
import sys
from base64 import b64encode
from contextlib import contextmanager, suppress
from unittest import mock

import fsspec
import pytest

from tests.processes import free_port, wait_until

BUCKET = "runs"
_NO_PROXY = dict.fromkeys(["NO_PROXY", "no_proxy"], "localhost,127.0.0.1")


@contextmanager
def _serving(command, port, variables):
    def is_ready():
        assert process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with mock.patch.dict(os.environ, variables | _NO_PROXY):
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
        try:
            wait_until(is_ready, pause=0.2)
            yield
        finally:
            process.kill()
            process.wait()


def azure_account(port, key):
    return (
        f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={b64encode(key).decode()};"
        f"BlobEndpoint=http://127.0.0.1:{port}/test"
    )


@contextmanager
def azure():
    if not shutil.which("azurite-blob"):
        pytest.skip("Azurite is not installed")
    port, key = free_port(), b"not a secret"
    command = ["azurite-blob", "--blobPort", port, "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    variables = {"AZURE_STORAGE_CONNECTION_STRING": azure_account(port, key)}
    variables["AZURITE_ACCOUNTS"] = f"test:{b64encode(key).decode()}"
    with _serving(command, port, variables):
        fsspec.filesystem("az", skip_instance_cache=True).mkdir(BUCKET)
        yield f"az://{BUCKET}"


@contextmanager
def google():
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--quiet", "--in-memory"]
    command += ["--host", "127.0.0.1", "--port", port, "--default-bucket", BUCKET]
    variables = {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}", "NO_GCE_CHECK": "true"}
    variables |= {"FSSPEC_GS_TOKEN": "anon", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
    with (
        _serving(command, port, variables),
        mock.patch.dict(fsspec.config.conf, gs={"token": "anon"}),
    ):
        yield f"gs://{BUCKET}"
