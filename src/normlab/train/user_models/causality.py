"""Tests that a user's language model takes the data's tokens, and sees only what it should."""

import torch
from torch import Tensor, nn

from normlab.core.errors import InputError, ModelFaultError, describe_exception
from normlab.train.seeding import seed_streams

_Part = tuple[slice, slice]  # rows and positions

_ROWS = 3
_LEAK = 1e-4  # of the change at the positions that were altered; rounding stays well below
_NOISE = 0.2
_UNTESTED = (
    "The model gives different logits for the same input and seed, so normlab could not rule out "
    "that it sees later tokens."
)


@torch.no_grad()
def check_token_model(
    model: nn.Module, context: int, vocab: int, causal: bool, device: str
) -> list[str]:
    """Raises InputError, or returns notes. It disturbs the model's weights."""
    outputs = _check_vocabulary(model.eval(), context, vocab, device)
    seed_streams(0, "causality")
    for weight in model.parameters():  # a branch that starts at zero would hide its leak
        fan_in = weight[0].numel() if weight.ndim > 1 else 1
        weight.add_(torch.randn_like(weight), alpha=_NOISE / fan_in**0.5)
    tokens = torch.randint(vocab, (_ROWS, context), device=device)
    notes: list[str] = []

    def leaks(altered: _Part, untouched: _Part) -> bool:
        other = tokens.clone()
        other[altered] = (other[altered] + torch.randint_like(other[altered], 1, vocab)) % vocab
        before, changed, after = (_logits(model, each) for each in (tokens, other, tokens))
        change, drift = ((each - before).abs().nan_to_num(0.0) for each in (changed, after))
        floor = _LEAK * change[altered].max()
        if drift.max() > floor:  # it keeps state, or has a random stream of its own
            notes[:] = [_UNTESTED]
            return False
        return bool(change[untouched].max() > floor)

    every = slice(None)
    first, later = (slice(1), every), (slice(1, None), every)
    if leaks(later, first) or leaks(first, later):  # a causal mask may lie along the batch
        raise ModelFaultError(
            "The model mixes the sequences of a batch: changing one changed another's logits. It "
            "is given (batch, time), so torch.nn's layers need batch_first=True."
        )
    for mode in ("eval", "train") if causal else ():  # batch norm leaks only while it trains
        model.train(mode == "train")
        for cut in sorted({1, context // 2, context - 1}):
            if leaks((every, slice(cut, None)), (every, slice(cut))):
                raise ModelFaultError(
                    f"The model can see later tokens: in {mode} mode, changing those from "
                    f"position {cut} on changed the logits before it. Next-token prediction would "
                    "let it cheat. It needs a causal mask that holds, or for an encoder "
                    "--set model.task=masked-token."
                )
    if outputs >= 2 * vocab:
        notes.append(
            f"The model has {outputs:,} outputs, and the data uses {vocab:,} of them. Set "
            "data.tokenizer to the model's own for a closer trial, or shrink its vocabulary "
            "through model.args for a quicker one."
        )
    return notes


def _logits(model: nn.Module, tokens: Tensor) -> Tensor:
    seed_streams(0, "the same dropout")
    logits: Tensor = model(tokens)
    return logits


def _check_vocabulary(model: nn.Module, context: int, vocab: int, device: str) -> int:
    remedy = "Give it a larger one, or lower data.vocab."
    # Token 2 is in every vocabulary, and is no model's padding.
    tokens = torch.full((_ROWS, context), min(2, vocab - 1), device=device)
    try:
        outputs: int = model(tokens).shape[-1]
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The model failed on token ids of shape {tuple(tokens.shape)}. "
            f"{describe_exception(error)}. If its sequences are shorter, lower model.context. If "
            "it takes other inputs, return a normlab.Task."
        ) from error
    if outputs < vocab:
        raise InputError(
            f"The model's vocabulary is too small: it has {outputs:,} outputs, and the data has "
            f"{vocab:,} tokens. {remedy}"
        )
    try:
        model(torch.full_like(tokens, vocab - 1))
    except (IndexError, RuntimeError) as error:
        raise InputError(
            f"The model's vocabulary is too small: it does not take token {vocab - 1:,}, the "
            f"data's last. {describe_exception(error)}. {remedy}"
        ) from error
    return outputs
