"""A Lightning step's calls of `self.log` and of its torchmetrics, made again on every worker."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from instep.adapters.attributes import Snapshot

#: The name of a metric, or None for the module; a method; its arguments and its keywords.
Call = tuple[str | None, str, tuple[Any, ...], dict[str, Any]]
_ABSENT = object()


class MetricNamed(NamedTuple):
    name: str


class LoggedCalls:
    def __init__(self, module: Any) -> None:
        self._module, kinds = module, (Metric, MetricCollection)
        self._metrics = {
            name: each for name, each in module.named_modules() if isinstance(each, kinds)
        }
        self._names = {id(each): name for name, each in self._metrics.items()}
        for each in self._metrics.values():
            if isinstance(each, Metric):  # Every worker's has seen all batches.
                each.sync_on_compute = each.dist_sync_on_step = False
                each.distributed_available_fn = bool

    @contextmanager
    def recording(self, batch: Any, pl: Any) -> Iterator[list[Call]]:
        """Within the block nothing is logged, and afterwards the metrics are as they were."""
        calls: list[Call] = []
        touched: dict[str, Snapshot] = {}
        is_nested = False

        def log(name: str, value: Any, *arguments: Any, **options: Any) -> None:
            if options.get("batch_size") is None and not isinstance(value, Metric):
                with suppress(Exception):  # Lightning says so if it needs the size.
                    options["batch_size"] = pl.utilities.data.extract_batch_size(batch)
            value = MetricNamed(self._names[id(value)]) if id(value) in self._names else value
            calls.append((None, "log", (name, _detached(value), *arguments), options))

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
                    return plain(*arguments, **options)
                finally:
                    is_nested = False

            return call

        with ExitStack() as stack:
            stack.enter_context(_shadowed(self._module, "log", log))
            for name, metric in self._metrics.items():
                for method in ("forward", "update", "reset"):
                    call = recorded(name, method, getattr(metric, method))
                    stack.enter_context(_shadowed(metric, method, call))
            yield calls
        for snapshot in reversed(touched.values()):
            snapshot.restore()

    def replay(self, calls: list[Call]) -> None:
        for name, method, arguments, options in calls:
            given = [self._metrics[a.name] if isinstance(a, MetricNamed) else a for a in arguments]
            getattr(self._module if name is None else self._metrics[name], method)(
                *given, **options
            )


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
