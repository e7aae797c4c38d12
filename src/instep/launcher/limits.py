"""How many workers one host can take. Past that, the launcher starts none."""

import resource

from instep.errors import UsageError
from instep.topology import hardware

#: The largest machines have under 1,000 hardware threads.
MOST_WORKERS = 2048
# The launcher holds two pipes to each worker.
_DESCRIPTORS_EACH = 2
# What a forked worker writes to before it has any model. `benchmarks.scale real` measures more.
_LEAST_BYTES_EACH = 24 << 20


def check_room(workers: int) -> None:
    if workers > MOST_WORKERS:
        raise UsageError(
            f"{workers:,} workers are more than the {MOST_WORKERS:,} that instep starts on one "
            "host. More workers than cores or GPUs make a run no faster."
        )
    if not hardware.allow_descriptors(_DESCRIPTORS_EACH * workers):
        needed = _DESCRIPTORS_EACH * workers + hardware.USUAL_DESCRIPTORS
        raise UsageError(
            f"{workers:,} workers need {needed:,} open files, and the hard limit here is "
            f"{resource.getrlimit(resource.RLIMIT_NOFILE)[1]:,}. Raise `ulimit -Hn`."
        )
    if (needed := workers * _LEAST_BYTES_EACH) > (free := hardware.memory_limit()):
        raise UsageError(
            f"{workers:,} workers need {needed / 1e9:.1f} GB of memory before they have any model, "
            f"and this host has {free / 1e9:.1f} GB free. Start fewer."
        )
