"""`timeline.jsonl`: events with times, which differ between the attempts of a run."""

import time
from typing import Any

from instep.storage import files
from instep.storage.run_folder import RunFolder


def add_event(folder: RunFolder, event: str, **details: Any) -> None:
    """Local."""
    if folder.is_writer:
        path = folder.path / "timeline.jsonl"
        with files.writing(path), path.open("ab") as timeline:
            timeline.write(files.json_bytes({"event": event, "time": time.time(), **details}))
