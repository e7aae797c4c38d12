"""Sums over a slow link in fewer bytes, with error feedback.

What rounding drops is kept and added to the next sum, so it is delayed and not lost (Seide et
al., 2014; Karimireddy et al., 2019). Each member adds up one slice at full precision and sends
it to the others, so the error does not grow with the number of members.
"""

import torch
import torch.nn.functional as F

from instep.comm.collectives.network_channel import NetworkChannel

KINDS = ("bf16", "int8")
# Values that share one int8 scale.
_BLOCK = 256


def encode(values: torch.Tensor, kind: str) -> torch.Tensor:
    if kind == "bf16":
        return values.to(torch.bfloat16).view(torch.uint8)
    blocks = F.pad(values.float(), (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
    scales = blocks.abs().amax(dim=1, keepdim=True) / 127
    levels = (blocks / scales).nan_to_num_(0).round_().clamp_(-127, 127).to(torch.int8)
    return torch.cat([scales.flatten().view(torch.uint8), levels.flatten().view(torch.uint8)])


def decode(data: torch.Tensor, kind: str, length: int) -> torch.Tensor:
    if kind == "bf16":
        return data.view(torch.bfloat16).float()
    blocks = len(data) // (_BLOCK + 4)
    scales, levels = data[: 4 * blocks].view(torch.float32), data[4 * blocks :].view(torch.int8)
    return (levels.view(-1, _BLOCK) * scales[:, None]).flatten()[:length]


class Compressor:
    def __init__(self, kind: str, channel: NetworkChannel, like: torch.Tensor) -> None:
        self._kind, self._channel = kind, channel
        self.residual = torch.zeros_like(like)

    def sum(self, tensor: torch.Tensor) -> None:
        """Replace `tensor` by nearly its sum over the members, the same on all of them."""
        kind, channel = self._kind, self._channel
        parts = self.residual.add_(tensor).tensor_split(channel.size)
        outgoing = [encode(part, kind) for part in parts]
        for part, sent in zip(parts, outgoing, strict=True):
            part.sub_(decode(sent, kind, len(part)))
        mine, lengths = parts[channel.index], [len(sent) for sent in outgoing]
        incoming = channel.all_to_all(outgoing, [lengths[channel.index]] * channel.size)
        theirs = [decode(part, kind, len(mine)) for part in incoming]
        total = torch.stack(theirs).sum(0)
        result = encode(total, kind)
        mine.add_(total - decode(result, kind, len(mine)))
        results = channel.all_to_all([result] * channel.size, lengths)
        for part, received in zip(tensor.tensor_split(channel.size), results, strict=True):
            part.copy_(decode(received, kind, len(part)))
        # A step that is skipped for a NaN must not pass it on to the next.
        self.residual.nan_to_num_(0, 0, 0)
