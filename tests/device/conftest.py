import os

import pytest

from tests import devices, stand_in


@pytest.fixture(autouse=True)
def device(monkeypatch):
    name = os.environ.get(devices.VARIABLE, stand_in.NAME)
    monkeypatch.setenv(devices.VARIABLE, name)
    return name


@pytest.fixture
def shared_device(monkeypatch, device):
    monkeypatch.setenv(devices.VARIABLE, f"{device.partition(':')[0]}:0")
