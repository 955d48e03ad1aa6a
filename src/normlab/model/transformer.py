"""A decoder-only transformer whose wiring comes from a placement."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.core.errors import InputError
from normlab.core.spec import ModelSpec
from normlab.model.holder import EXAMPLES, POSITIONS, TOKENS, Axes, Holder, find_axes, side_by_side
from normlab.model.layers import MLP, Attention, MakeNorm, Norms, built_in_norm, position_angles
from normlab.model.placements.holdings import configured
from normlab.model.placements.rules import Placement, Stream


class Block(nn.Module):
    def __init__(
        self, spec: ModelSpec, rule: type[Placement], number: int, make_norm: MakeNorm
    ) -> None:
        super().__init__()
        self.attention = Attention(spec, make_norm, rule.qkv_norm)
        self.mlp = MLP(spec)
        self.norms = Norms(make_norm)
        self.learned = nn.ParameterDict({name: _scalar(name, rule) for name in rule.learns})
        self.holder = Holder(rule(number, spec.depth, dict(self.learned.items())), spec.width)
        self.axes: list[Axes | None] | None = None  # unless its stream is one (b, t, d)

    def forward(self, stream: Stream) -> Stream:
        return self.norms.in_turn(partial(self.call, "block", stream, self.attention, self.mlp))

    def call(self, method: str, *arguments: Any) -> Stream:
        """Call one of the placement's methods, with this block's weights."""
        placement = self.holder.lend(dict(self.learned.items()))
        stream = getattr(placement, method)(*arguments)
        if stream is None:
            raise InputError("The rule must return the new stream, and returned None.")
        self.holder.check_unchanged(placement)
        return stream

    def measured_stream(self, stream: Stream) -> Any:
        """All of the block's streams as one (b, t, features), for the recorder."""
        return stream if self.axes is None else side_by_side(stream, self.axes)


class Transformer(nn.Module):
    """Maps token ids (b, t) to the logits of each next token (b, t, vocab)."""

    positions: Tensor | None

    def __init__(
        self,
        spec: ModelSpec,
        rule: type[Placement],
        vocab: int,
        make_norm: MakeNorm | None = None,
        before_block: Callable[[int], object] = lambda number: None,
    ) -> None:
        super().__init__()
        self.spec, make_norm = spec, make_norm or built_in_norm(spec)
        rule = configured(rule, spec.placement_args)
        self.embedding = nn.Embedding(vocab, spec.width)
        if spec.positions == "learned":
            self.positions = nn.Parameter(torch.zeros(spec.context, spec.width))
        else:
            table = _sinusoids(spec.context, spec.width) if spec.positions == "sinusoidal" else None
            self.register_buffer("positions", table, persistent=False)
        self.blocks = nn.ModuleList()
        for number in range(1, spec.depth + 1):
            before_block(number)
            self.blocks.append(Block(spec, rule, number, make_norm))
        self.leaving_norms = Norms(make_norm)
        has_final_norm = rule.final_norm if spec.final_norm == "auto" else spec.final_norm
        self.final_norm = make_norm(spec.width) if has_final_norm else nn.Identity()
        self.output = nn.Linear(spec.width, vocab, bias=spec.output_bias)
        if spec.tie_embeddings:
            self.output.weight = self.embedding.weight
        self._rehearse()

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)  # (b, t, d)
        if self.spec.scale_embeddings:
            x = x * math.sqrt(self.spec.width)
        if self.positions is not None:
            x = x + self.positions[: tokens.shape[1]]
        x = functional.dropout(x, self.spec.dropout, self.training)
        blocks: list[Any] = list(self.blocks)
        stream = blocks[0].call("enter", x)
        for block in blocks:
            stream = block(stream)
        y = self.leaving_norms.in_turn(partial(blocks[-1].call, "leave", stream))
        if not isinstance(y, Tensor) or y.shape != x.shape:
            found = f"has the shape {tuple(y.shape)}" if isinstance(y, Tensor) else "is no tensor"
            raise InputError(
                f"After the last block, the stream {found}. Define leave(self, state, norm) to "
                f"return one tensor of (batch, time, width), here {tuple(x.shape)}."
            )
        logits: Tensor = self.output(self.final_norm(y))
        return logits

    @torch.no_grad()
    def _rehearse(self) -> None:
        """A first pass makes the norms that the rule calls for, and shows its stream's shape."""
        buffers = [(buffer, buffer.clone()) for buffer in self.buffers()]
        streams: dict[Any, list[Stream]] = {block: [] for block in self.blocks}
        hooks = [b.register_forward_hook(lambda b, _, out: streams[b].append(out)) for b in streams]
        self.eval()
        for tokens in TOKENS:
            self(torch.tensor(tokens) % self.embedding.num_embeddings)
            usual = (EXAMPLES, POSITIONS, self.spec.width)
            if all(getattr(own[0], "shape", None) == usual for own in streams.values()):
                break
        else:
            for block, own in streams.items():
                block.axes = find_axes(own)
        self.train()
        for hook in hooks:
            hook.remove()
        for buffer, before in buffers:
            buffer.copy_(before)


def _scalar(name: str, rule: type[Placement]) -> Tensor:
    try:
        return torch.tensor(float(rule.learns[name]))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"`learns` holds single numbers, and {name!r} is none. Make a larger weight in "
            f"setup(self, width), such as self.{name} = nn.Parameter(torch.zeros(width))."
        ) from None


def _sinusoids(context: int, width: int) -> Tensor:
    angles = position_angles(context, width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]
