"""How each per-block measure is titled, scaled and explained."""

from typing import NamedTuple


class Caption(NamedTuple):
    title: str
    unit: str
    reading: str
    decades: int = 8  # spanned by its logarithmic colour scale; 0 for a scale from 0 to 1


CAPTIONS = {
    "likeness": Caption(
        "Likeness between tokens",
        "mean cosine",
        "How alike the tokens of a sequence look after each block: 0 is unrelated, 1 identical. A "
        "model that stays at 1 has lost track of its input.",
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
}
