"""`compile=True`. A loss's last reductions stay outside the compiled graph where they must show."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]
_MASKING = {"mul", "where", "masked_fill", "stack", "sum", "abs", "pow", "square", "view", "float"}
_MASKING |= {"cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss"}
_DEEPEST_MASK = 6


class Compiler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._compiled: dict[Any, Any] = {}

    def __call__(self, function: Any, shows_reductions: bool = False) -> Any:
        """A bare loss's count is read from its last nodes, which a compiled graph would hide."""
        if (key := (function, shows_reductions)) not in self._compiled:
            backend = self.without_scalars if shows_reductions else self._backend
            self._compiled[key] = torch.compile(function, backend=backend)
        return self._compiled[key]

    def without_scalars(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """Compile all but the last scalars, and the masks under which they were added up."""
        tail: dict[fx.Node, int] = {}
        for node in reversed(graph.graph.nodes):
            value = node.meta.get("example_value")
            users = [each for each in node.users if each.op != "output"]
            has_gradient = isinstance(value, torch.Tensor) and value.requires_grad
            if node.op.startswith("call") and has_gradient and all(u in tail for u in users):
                depth = 1 + max((tail[each] for each in users), default=_DEEPEST_MASK)
                if not value.ndim:  # type: ignore[union-attr]
                    tail[node] = 0
                elif (
                    depth <= _DEEPEST_MASK
                    and getattr(node.target, "__name__", node.target) in _MASKING
                ):
                    tail[node] = depth
        if not tail:
            return self._backend(graph, inputs)
        places = [node for node in graph.graph.nodes if node.op == "placeholder"]
        (output,) = (node for node in graph.graph.nodes if node.op == "output")
        needed = {each: None for node in (*tail, output) for each in node.all_input_nodes}
        between = [node for node in needed if node not in tail]
        head = _subgraph(graph, places, lambda node: node not in tail, between)
        rest = _subgraph(graph, between, tail.__contains__, output.args[0])
        compiled = self._backend(head, inputs)
        return lambda *arguments: rest(*compiled(*arguments))


def _subgraph(
    whole: fx.GraphModule, inputs: list[fx.Node], keeps: Callable[[fx.Node], bool], outputs: Any
) -> fx.GraphModule:
    graph, copies = fx.Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = node.meta
        # Dynamo's own attributes, which it reads when it splits a graph into buckets.
        vars(copies[node]).update({k: v for k, v in vars(node).items() if "dynamo" in k})
    for node in whole.graph.nodes:
        if node.op not in ("placeholder", "output") and keeps(node):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(fx.map_arg(tuple(outputs), copies.__getitem__)))
    made = fx.GraphModule(whole, graph)
    made.meta.update(whole.meta)
    vars(made).update({k: v for k, v in vars(whole).items() if k not in vars(made)})
    return made
