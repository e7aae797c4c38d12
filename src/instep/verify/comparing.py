"""From the records of two runs to a finding: pure functions."""

from instep.errors import name_some
from instep.verify.records import Finding, Record, Variable

_PYTHON_STATE = (
    "Keep counters and queues in the model's buffers or in instep.carried(), draw from the global "
    "generators, and use the rank only to print."
)


def first_difference(a: Record, b: Record) -> int | None:
    """After how many steps the weights first differ."""
    shared = sorted(a.moments.keys() & b.moments.keys())
    return next((n for n in shared if a.moments[n].weights != b.moments[n].weights), None)


def of_resume(whole: Record, resumed: Record, stop: int) -> Finding | None:
    last = max(whole.moments.keys() & resumed.moments.keys())
    step = first_difference(whole, resumed)
    if step is None:
        forgotten = {
            k: v for k, v in _differing(whole, resumed, last).items() if v.is_training_state
        }
        if not forgotten:
            return None
        effect = "The trained weights are the same"
    else:
        forgotten = _suspects(whole, resumed, stop)
        effect = f"Stopped after step {stop} and resumed, the run has other weights at step {step}"
        before = whole.moments[step - 1], resumed.moments.get(step - 1)
        if before[1] and before[0].rates != before[1].rates:
            effect += f", and a rate of {before[1].rates[0]:.4g} for {before[0].rates[0]:.4g}"
    if not forgotten:
        return Finding(
            "resume",
            f"a resume forgets something that the loss at {whole.loss_line} or its data depends "
            f"on. {effect}.\nName all that changes from step to step in Trainer's `state`.",
        )
    name = next(iter(forgotten))
    remedy = f'Pass state={{"{name.rpartition(".")[2]}": {name}}} to Trainer.'
    if not forgotten[name].is_training_state:
        remedy = (
            "Keep it in a dict that is in Trainer's `state`. For a count of steps use "
            "trainer.steps, and for random numbers the global generators."
        )
    return Finding("resume", f"a resume forgets {_listed(forgotten)}. {effect}.\n{remedy}")


def of_workers(whole: Record, alone: Record, workers: int) -> Finding | None:
    step = first_difference(whole, alone)
    if step is None:
        return None
    changing = _suspects(whole, alone, step)
    cause = f"The workers' own {_listed(changing)} may be the cause" if changing else ""
    cause = cause or f"The loss at {whole.loss_line}, or its data, depends on the worker"
    return Finding(
        "workers",
        f"with the same micro-batches, 1 worker and {workers} have other weights at step {step}. "
        f"{cause}.\n{_PYTHON_STATE}",
    )


def of_batches(whole: Record, alone: Record, workers: int) -> Finding | None:
    if whole.global_batch == alone.global_batch:
        return None
    return Finding(
        "global batch",
        f"the global batch is {alone.global_batch} on 1 worker and {whole.global_batch} on "
        f"{workers}, so their number changes the result.\nGive Loader a global_batch that does "
        "not depend on world.size. It is the batch of all workers together.",
    )


def _differing(a: Record, b: Record, step: int) -> dict[str, Variable]:
    ours, theirs = a.moments[step].variables, b.moments[step].variables
    return {k: v for k, v in ours.items() if k in theirs and theirs[k].checksum != v.checksum}


def _suspects(a: Record, b: Record, step: int) -> dict[str, Variable]:
    """The variables that differ and that the training changes."""
    first = a.moments[min(a.moments)].variables
    found = {
        name: variable
        for name, variable in _differing(a, b, step).items()
        if name in first and first[name].checksum != variable.checksum
    }
    likeliest = min(map(_unlikeliness, found.values()), default=0)
    return {name: each for name, each in found.items() if _unlikeliness(each) == likeliest}


def _unlikeliness(variable: Variable) -> int:
    """What follows from a cause, such as a running loss, differs too."""
    if variable.is_training_state or variable.kind in ("Generator", "RandomState", "Random"):
        return 0
    return {"int": 1, "float": 3}.get(variable.kind, 2)


def _listed(found: dict[str, Variable]) -> str:
    return name_some(f"`{name}`, the {each.kind} at {each.line}" for name, each in found.items())
