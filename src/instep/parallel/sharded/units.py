"""A module whose parameters FSDP2 gathers together, and how a model is divided into those."""

import warnings
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from instep import internals
from instep.errors import UsageError
from instep.parallel.sharded.mesh import Mesh
from instep.tensors import checksums, nested, shards
from instep.tensors.memory import discard, reserve, scratch

_WATCHED_CALLS = 2


def find_units(model: nn.Module, kinds: tuple[type[nn.Module], ...]) -> dict[str, nn.Module]:
    """By name: the model itself, and each module of these kinds that can be gathered alone."""
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    paths = Counter(m for _, m in model.named_modules(remove_duplicate=False))
    # It reads its projection's weight without calling it.
    attention = (m for m in model.modules() if isinstance(m, nn.MultiheadAttention))
    never_called = {child for each in attention for child in each.children()}
    found = {"": model}
    for name, module in model.named_modules():
        if isinstance(module, kinds) and module not in never_called:
            inside = Counter(p for _, p in module.named_parameters(remove_duplicate=False))
            # A tied weight must be gathered for both its uses, so it goes to the enclosing unit.
            if inside and all(uses[p] == count * paths[module] for p, count in inside.items()):
                found[name] = module
    return found


def own_modules(unit: nn.Module, units: Sequence[nn.Module]) -> list[nn.Module]:
    """Those that are in no unit within it, children first, as FSDP2 orders them."""
    seen = {*units}

    def visit(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if child not in seen:
                seen.add(child)
                yield from visit(child)
        yield module

    return list(visit(unit))


def shardable(modules: Sequence[nn.Module]) -> list[nn.Parameter]:
    """FSDP2 takes no scalars, and one dtype a unit. Every worker keeps the others whole."""
    own = dict.fromkeys(p for module in modules for p in module.parameters(recurse=False))
    able = [p for p in own if p.ndim and p.numel() and not p.is_complex()]
    sizes: Counter[torch.dtype] = Counter()
    for parameter in able:
        sizes[parameter.dtype] += parameter.numel() * parameter.itemsize
    return [parameter for parameter in able if parameter.dtype == sizes.most_common(1)[0][0]]


class Unit:
    """Make the inner ones first. It is also the all-gather that FSDP2 calls for its module."""

    def __init__(self, name: str, module: nn.Module, mesh: Mesh) -> None:
        self.name, self.mesh = name, mesh
        self.module: Any = module
        self.exchange, self.channel = mesh.exchange, mesh.channel
        self.number = self.exchange.add(self)
        #: The parameters that the optimizer sees, and those that a pass sees in their place.
        self.shards: list[nn.Parameter] = []
        self.gathered: list[nn.Parameter] = []
        self._is_priming, self._calls = True, 0
        self._buffer: weakref.ref[torch.UntypedStorage] | None = None
        self._checksums: list[int] | None = None
        self._marker: torch.Tensor | None = None

    def shard(self, modules: Sequence[nn.Module], reshard: bool, exact: bool) -> None:
        """`modules` are its own."""
        module, is_root, parameters = self.module, not self.name, shardable(modules)
        places = {
            parameter: (owner, name)
            for owner in modules
            for name, parameter in owner.named_parameters(recurse=False)
        }
        self._places = [places[parameter] for parameter in parameters]
        for parameter in parameters:
            parameter.data = parameter.data.contiguous()
        # These run between FSDP2's own two hooks.
        module.register_forward_pre_hook(self._before_forward, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._after_forward)
        reshards = reshard and not is_root
        whole = places.keys() - set(parameters)
        mesh = self.mesh.device_mesh
        fully_shard(module, mesh=mesh, reshard_after_forward=reshards, ignored_params=whole)
        if exact and not is_root:
            module.register_forward_pre_hook(self._hide_inputs, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._after_call)
        module.set_custom_all_gather(self)
        module.set_requires_gradient_sync(False, recurse=False)  # The reducer takes them.
        module.set_reshard_after_backward(reshards, recurse=False)

        def gather_root(*_: Any) -> None:
            """A pass may call a part of another sharded model, as `teacher.model(x)`."""
            if not torch.compiler.is_compiling() and self.exchange.is_open:
                module.unshard()

        for owner in dict.fromkeys(owner for owner, _ in self._places) if is_root else ():
            if owner is not module:
                owner.register_forward_pre_hook(gather_root, prepend=True)
        self.shards = [getattr(owner, name) for owner, name in self._places]
        if self.shards and self.shards[0].is_cpu:
            # Nothing overlaps on a CPU, so gathering ahead would only hold a second unit.
            module.set_modules_to_backward_prefetch([module])
        for parameter, shard in zip(parameters, self.shards, strict=True):
            internals.share_gradient_hooks(parameter, shard)
            # The script may still refer to it, as an optimizer that was made too early does.
            parameter.data, vars(parameter)[shards.REPLACED] = parameter.data.new_empty(0), True

    def make_root(self) -> None:
        """FSDP2 takes the first module that is called for the root, and a script may call any."""
        vars(self.module)["instep_begin"] = lambda _: None
        register_fsdp_forward_method(self.module, "instep_begin")
        with torch.no_grad():
            self.module.instep_begin(0)  # On a GPU, torch 2.11 needs an argument.
        del self.module.instep_begin
        # What is in no other unit stays gathered for all passes, so this cannot harm the root.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")

    def prime(self) -> None:
        """FSDP2 makes the gathered parameters at its first gather, and then keeps the objects."""
        self.module.unshard()
        self.gathered = [getattr(owner, name) for owner, name in self._places]
        self.module.reshard()
        self._is_priming, self.stamps = False, list(map(internals.stamp_of_shard, self.shards))

    def packed(self) -> torch.Tensor:
        """This worker's part of a gather, as FSDP2 lays it out."""
        parts = [self.mesh.padded(shard) for shard in self.shards]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def all_gather(self, mine: torch.Tensor | None = None, out: torch.Tensor | None = None) -> None:
        """Every worker must call it. One that only serves the others gives no arguments."""
        mine = self.packed() if mine is None else mine
        if not (self.exchange.gathers_in_bf16 and self.name and mine.dtype == torch.float32):
            self.channel.all_gather(mine, out)
            return
        # Autocast would round the matrices anyway. Vectors, such as a norm's gains, keep all bits.
        lengths, size = list(map(self.mesh.padded_length, self.shards)), self.mesh.group.size
        parts = [
            part.bfloat16() if shard.ndim > 1 else part.view(torch.bfloat16)
            for shard, part in zip(self.shards, mine.split(lengths), strict=True)
        ]
        sent = torch.cat(parts)
        heard = None if out is None else scratch(sent.dtype, size * len(sent), sent.device)
        self.channel.all_gather(sent, heard)
        if out is not None and heard is not None:
            places = out.view(size, -1).split(lengths, 1)
            arrived = heard.view(size, -1).split(list(map(len, parts)), 1)
            for shard, place, part in zip(self.shards, places, arrived, strict=True):
                (place if shard.ndim > 1 else place.view(torch.bfloat16)).copy_(part)

    def release(self, failed: bool) -> None:
        if self._is_priming:
            return
        if failed and not self.name and hasattr(self.module, "reset_iter_state"):
            self.module.reset_iter_state()
        self.module.reshard()
        for parameter in self.gathered:
            parameter.grad = None

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        buffer = scratch(dtype, size[0], device)
        self._buffer = weakref.ref(buffer.untyped_storage())
        return buffer

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        if not self._is_priming:
            self.exchange.gather(self, input_tensor, output_tensor)
            # FSDP2 would allocate these next, and faulting them in would outlast the gather.
            for whole in self.gathered:
                length = self.mesh.padded_length(whole) * self.mesh.group.size
                reserve(whole, length * whole.itemsize)
        elif not torch.equal(input_tensor.view(torch.uint8), self.packed().view(torch.uint8)):
            raise UsageError(
                f"torch {torch.__version__} lays out a gather of {self.name or 'the model'} in a "
                "way that instep does not know. Upgrade instep, or use an earlier torch."
            )

    @torch.compiler.disable
    def _hide_inputs(self, _: nn.Module, arguments: Any, keywords: Any) -> Any:
        """FSDP2 learns that a unit's backward pass is over from a node before its inputs.

        That node changes the order in which an input's gradients are added, and so the bits. It
        gets a marker in their place, which `_after_forward` adds to the outputs. Autograd runs
        later nodes first, so it reaches the marker when the unit's own are done.
        """
        if not torch.is_grad_enabled() or not self.shards:
            return None
        marker = torch.full((), -0.0, device=self.shards[0].device, requires_grad=True)
        self._hidden = arguments, keywords
        return (marker,), {}

    @torch.compiler.disable
    def _before_forward(self, _: nn.Module, arguments: Any, keywords: Any) -> Any:
        # FSDP2 holds it until the next gather is done, for an overlap that a CPU does not have.
        if self._buffer and (used := self._buffer()) is not None:
            discard(used)
        self._calls += self.module.training
        is_watched = self.module.training and self._calls <= _WATCHED_CALLS
        self._checksums = checksums.of_tensors(self.gathered) if is_watched else None
        hidden = vars(self).pop("_hidden", None)
        self._marker = hidden and arguments[0]
        return hidden

    @torch.compiler.disable
    def _after_forward(self, _: nn.Module, __: Any, output: Any) -> Any:
        if self._checksums and self._checksums != checksums.of_tensors(self.gathered):
            raise UsageError(
                f"The forward pass of {self.name or 'the model'} writes to a parameter, which a "
                "sharded model would forget. Make that change after trainer.step."
            )
        marker, self._marker = self._marker, None

        def prepared(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or not value.requires_grad:
                return value
            if marker is not None:
                return value + marker.to(value.dtype)  # Adding -0 changes no bit.
            # A change in place to a view would drop the hook that gathers for the backward pass.
            return value.clone() if internals.is_view(value) else value

        return (
            nested.map_tensors(output, prepared) if self.name and torch.is_grad_enabled() else None
        )

    @torch.compiler.disable
    def _after_call(self, *_: Any) -> None:
        """After a call by the script itself, `parameters()` must be the optimizer's again."""
        if not self.exchange.is_open:
            self.module.reshard()
