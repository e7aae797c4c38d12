"""Records the operators that a pass runs, as a function that runs them again.

A small model's pass is mostly not arithmetic: it is modules calling functions, and autograd
building a graph and walking it. The function has none of that, and gives the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from instep.base import rng
from instep.internals import TorchDispatchMode
from instep.tensors import nested

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ATEN = torch.ops.aten
# The commonest operators by their own bindings, which take half as long to call.
_DIRECT: dict[Any, Any] = {_ATEN.t.default: torch.t, _ATEN.view.default: torch.Tensor.view}
_DIRECT |= {_ATEN.mm.default: torch.mm, _ATEN.addmm.default: torch.addmm}
_DIRECT |= {_ATEN.relu.default: torch.relu, _ATEN.sum.dim_IntList: torch.sum}
_PLAIN = (bool, int, str, type(None))


@dataclass
class Program:
    source: str
    #: What the source names besides its arguments: operators, parameters, and other constants.
    constants: dict[str, Any]

    def same_as(self, other: "Program") -> bool:
        pairs = zip(self.constants.values(), other.constants.values(), strict=True)
        return self.source == other.source and all(_same(*pair) for pair in pairs)

    def tensors(self) -> list[torch.Tensor]:
        return [each for each in self.constants.values() if isinstance(each, torch.Tensor)]

    def function(self) -> Callable[..., Any]:
        namespace = dict(self.constants)
        exec(compile(self.source, "<a captured pass>", "exec"), namespace)
        return namespace["replay"]


def _same(a: Any, b: Any) -> bool:
    return a is b or (not isinstance(a, torch.Tensor) and a == b)


class Tape(TorchDispatchMode):
    """Within `with`, operators run as usual and are recorded."""

    def __init__(self, inputs: Sequence[torch.Tensor], device: torch.device) -> None:
        super().__init__()
        #: The first thing that the pass did and that no replay would do.
        self.obstacle: str | None = None
        self.draws, self._device = False, device
        self._constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        # Held, so that no two of them ever have one id.
        self._seen: list[Any] = []
        self._lines = [f"def replay({', '.join(map(self._new_name, inputs))}):"]

    def __enter__(self) -> "Tape":
        self._generators = rng.python_states()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._generators != rng.python_states():
            self.obstacle = self.obstacle or "draws from NumPy or `random`"

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        self.draws |= torch.Tag.nondeterministic_seeded in operator.tags
        self.obstacle = self.obstacle or self._obstacle(operator, args, kwargs, result)
        if operator is _ATEN.detach.default:
            self._names[id(result)] = self._written(args[0])
            self._seen.append(result)
        elif operator is _ATEN.lift_fresh.default:  # As in torch.tensor([1, 2]).
            values, like = self._written(result.tolist()), self._written(result.dtype)
            self._add(f"{self._constant(torch.tensor)}({values}, dtype={like})", result)
        else:
            arguments = [*map(self._written, args)]
            arguments += [f"{name}={self._written(value)}" for name, value in kwargs.items()]
            function = self._constant(_DIRECT.get(operator, operator.op))
            self._add(f"{function}({', '.join(arguments)})", result)
        return result

    def _obstacle(self, operator: Any, args: Any, kwargs: Any, result: Any) -> str | None:
        if _READS_VALUES.intersection(operator.tags) and not _is_gather(operator, args):
            return f"reads a tensor's values ({operator})"
        if operator.namespace in ("c10d", "profiler"):  # FSDP2 marks its gathers for the profiler.
            return f"exchanges values between workers, or is profiled ({operator})"
        if self._device.type == "cpu":
            return None
        if _waits_for_the_device(operator, args):
            return f"reads a tensor's values ({operator})"
        # fp32 attention keeps its seed on the CPU, but on the device while a graph is captured.
        if "attention" in operator.__name__ or operator is _ATEN.detach.default:
            return None
        # A CUDA graph repeats only the device's work. A literal is copied there from the host.
        leaves, _ = nested.flatten((args, kwargs, result))
        if operator is _ATEN.lift_fresh.default or any(
            isinstance(each, torch.Tensor) and each.is_cpu for each in leaves
        ):
            return f"uses a tensor on the CPU ({operator})"
        return None

    def program(self, outputs: Any) -> Program:
        lines = [*self._lines, f"return {self._written(outputs)}"]
        return Program("\n    ".join(lines), self._constants)

    def _add(self, call: str, result: Any) -> None:
        self._lines.append(f"{self._targets(result)} = {call}")

    def _targets(self, result: Any) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(map(self._targets, result))}]"
        return self._new_name(result) if isinstance(result, torch.Tensor) else "_"

    def _new_name(self, tensor: torch.Tensor) -> str:
        self._seen.append(tensor)
        self._names[id(tensor)] = name = f"t{len(self._seen)}"
        return name

    def _written(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._written, value))}]"
        if type(value) in _PLAIN:
            return repr(value)
        if isinstance(value, torch.Tensor) and id(value) in self._names:
            return self._names[id(value)]
        return self._constant(value)

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name


def _is_gather(operator: Any, args: Any) -> bool:
    """Indexing has a shape that depends on values only where the index is a mask."""
    if operator is not _ATEN.index.Tensor:
        return False
    return all(index is None or index.dtype == torch.int64 for index in args[1])


def _waits_for_the_device(operator: Any, args: Any) -> bool:
    """These have no tag that says so."""
    if "index_put" in operator.__name__:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return "linalg_check_errors" in operator.__name__
