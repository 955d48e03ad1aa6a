"""How each per-block measure is titled, scaled and explained."""

from collections.abc import Sequence
from typing import NamedTuple

from normlab.core.text import first_few

_MOST_NAMED = 4


class Caption(NamedTuple):
    title: str
    unit: str
    caption: str
    decades: int = 8  # spanned by its logarithmic colour scale; 0 for a linear one


CAPTIONS = {
    "signal": Caption(
        "Signal by block",
        "signal",
        "The share of each block's output that depends on the input. Most runs dip early and come "
        "back. Where it turns dark and stays so, the model has stopped reading its input.",
        decades=12,
    ),
    "likeness": Caption(
        "Likeness between tokens",
        "mean cosine",
        "How alike the tokens of a sequence look after each block: 0 is unrelated, 1 identical. A "
        "model that trains can come near 1 too, so go by the signal to see whether it is lost.",
        decades=0,
    ),
    "gradient": Caption(
        "Gradient by block",
        "gradient norm",
        "The gradient that reaches each block. A block that gets almost none has stopped learning. "
        "The shape at init does not tell whether a run will collapse.",
    ),
    "stream": Caption(
        "Size of the residual stream",
        "root mean square",
        "The size of each block's output. A norm on the main road holds it near 1; without one, "
        "every side road adds to it.",
    ),
    "update": Caption(
        "Size of one update",
        "update ÷ weights",
        "How far one update moves a block's matrices, as a share of their size.",
    ),
    "logit": Caption(
        "Largest attention logit",
        "logit",
        "Logits that keep growing make each token attend to just one other, and training unstable.",
    ),
    "entropy": Caption(
        "Attention entropy",
        "nats",
        "How widely a token attends. Near 0 it reads a single position.",
        decades=0,
    ),
}


def left_out(labels: Sequence[str]) -> str:
    """A sentence for the cells that a figure lacks because the measure does not apply."""
    names = first_few(labels, _MOST_NAMED)
    return f" Left out, since this cannot be measured in them: {names}." * bool(labels)
