from pathlib import Path

import pytest

from instep.run.journal import Journal
from tests.processes import rows


@pytest.mark.parametrize(
    "tail", [b"", b'{"step": 3, "lo', b"\0\0\0\n", b"\r\n\r\n", b'[1]\n{"step": 9}\n']
)
def test_what_a_killed_attempt_left_is_replaced(tail):
    Path("metrics.jsonl").write_bytes(b'{"step": 1}\r\n{"step": 2, "stale": 1}\n' + tail)
    journal = Journal(Path("metrics.jsonl"))
    journal.resume({"step": 2, "loss": 0.5})
    journal.begin(3, 0)
    journal.record({"loss": float("nan")})
    journal.write()
    assert rows(".") == [
        {"step": 1},
        {"step": 2, "loss": 0.5},
        {"step": 3, "epoch": 0, "loss": None},
    ]
