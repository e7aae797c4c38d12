"""A step's calls of its torchmetrics and of Lightning's `self.log`, made again on every worker."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from instep.adapters.attributes import Snapshot

#: A metric's name, a logger's number or None for the module; a method; and its arguments.
Call = tuple[str | int | None, str, tuple[Any, ...], dict[str, Any]]
_ABSENT, _MOST_METRICS = object(), 1000


class MetricNamed(NamedTuple):
    name: str


class Computed(NamedTuple):
    """The result of an earlier call of `compute`, or its item under `key`."""

    call: int
    key: Any


class LoggedCalls:
    def __init__(self, module: Any, loggers: list[Any]) -> None:
        self._module, self._loggers, found = module, loggers, dict(module.named_modules())
        for name, held in vars(module).items():
            if type(held) is dict and not name.startswith("_") and len(held) < _MOST_METRICS:
                found |= {f"{name}[{key}]": each for key, each in held.items()}
        self._metrics = {k: v for k, v in found.items() if isinstance(v, Metric | MetricCollection)}
        self._names = {id(each): name for name, each in self._metrics.items()}

    @contextmanager
    def recording(self, batch: Any, pl: Any) -> Iterator[list[Call]]:
        """Within the block nothing is logged, and afterwards the metrics are as they were."""
        calls: list[Call] = []
        touched: dict[str, Snapshot] = {}
        computed: dict[int, tuple[Computed, Any]] = {}
        is_nested = False

        def log(name: str, value: Any, *arguments: Any, **options: Any) -> None:
            if options.get("batch_size") is None and not isinstance(value, Metric):
                with suppress(Exception):  # Lightning says so if it needs the size.
                    options["batch_size"] = pl.utilities.data.extract_batch_size(batch)
            value = MetricNamed(self._names[id(value)]) if id(value) in self._names else value
            value = computed.get(id(value), (value,))[0]
            calls.append((None, "log", (name, _detached(value), *arguments), options))

        def direct(logger: int, *arguments: Any, **options: Any) -> None:
            calls.append((logger, "log_metrics", arguments, options))

        def recorded(name: str, method: str, plain: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any, **options: Any) -> Any:
                nonlocal is_nested
                if is_nested:
                    return plain(*arguments, **options)
                if name not in touched:
                    touched[name] = _snapshot(self._metrics[name])
                calls.append((name, method, tuple(map(_detached, arguments)), options))
                is_nested = True
                try:
                    result = plain(*arguments, **options)
                finally:
                    is_nested = False
                items = result.items() if isinstance(result, dict) else [(None, result)]
                for key, value in items if method == "compute" else ():
                    computed[id(value)] = Computed(len(calls) - 1, key), value
                return result

            return call

        with ExitStack() as stack:
            stack.enter_context(_shadowed(self._module, "log", log))
            for name, metric in self._metrics.items():
                for method in ("forward", "update", "compute", "reset"):
                    call = recorded(name, method, getattr(metric, method))
                    stack.enter_context(_shadowed(metric, method, call))
            for number, logger in enumerate(self._loggers):
                call = partial(direct, number)
                stack.enter_context(_shadowed(logger, "log_metrics", call))
            yield calls
        for snapshot in reversed(touched.values()):
            snapshot.restore()

    def replay(self, calls: list[Call]) -> None:
        targets = {None: self._module, **dict(enumerate(self._loggers)), **self._metrics}
        results: list[Any] = []

        def real(value: Any) -> Any:
            if isinstance(value, Computed):
                return results[value.call] if value.key is None else results[value.call][value.key]
            return self._metrics[value.name] if isinstance(value, MetricNamed) else value

        for name, method, arguments, options in calls:
            results.append(getattr(targets[name], method)(*map(real, arguments), **options))


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _snapshot(metric: nn.Module) -> Snapshot:
    return Snapshot({name: vars(each) for name, each in metric.named_modules()}, any_size=True)


@contextmanager
def _shadowed(holder: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(holder)
    before, own[name] = own.get(name, _ABSENT), value
    try:
        yield
    finally:
        own.pop(name) if before is _ABSENT else own.update({name: before})
