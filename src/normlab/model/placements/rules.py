"""Each placement of the norms, as a rule that reads like its equation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

# Rules run on tensors to train, and on symbols to give formulas and diagrams.
Stream = Any
Layer = Callable[[Stream], Stream]


@dataclass
class Placement:
    """How one block joins its sublayers to the residual stream.

    Subclass it and write `sublayer`, or `block` if the rule spans both sublayers. Every call of
    `norm` applies a norm of its own, with its own weights. Numbers, words and switches in the
    class's body are constants, which a study sets as `model.placement_args.NAME`.

    `setup`, `enter` and `leave` give it layers and streams of its own. To share a layer among
    blocks, make it in block 1 and return it from `enter`. Its layers keep the init that it gives
    them; all other weights are those of every arm with that seed. `sublayer_index` is 0 for
    attention and 1 for the MLP. A rule is refused if it reads later tokens, or uses weights that
    would not be trained.
    """

    number: int  # of this block, from 1
    depth: int  # blocks in the model
    learned: Mapping[str, Stream]  # this block's own scalars, as named in `learns`

    final_norm: ClassVar[bool] = True
    init: ClassVar[str] = "normal"  # what model.init = "auto" stands for
    learns: ClassVar[Mapping[str, float]] = {}  # name -> starting value
    qkv_norm: ClassVar[bool] = False  # normalize each head's queries, keys and values
    training = False  # true in a pass that trains, as for dropout

    def setup(self, width: int) -> None:
        """Called once a block. Layers and parameters that it sets on `self` are trained."""

    def enter(self, x: Stream) -> Stream:
        """Before the first block: from the embeddings to the stream, any tensor or tuple."""
        return x

    def leave(self, state: Stream, norm: Layer) -> Stream:
        """After the last block, and before the final norm: back to one tensor (b, t, d)."""
        return state

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        raise NotImplementedError("a placement defines sublayer(self, x, f, norm)")

    def block(self, x: Stream, attention: Layer, mlp: Layer, norm: Layer) -> Stream:
        self.sublayer_index = 0  # for weights that attention and the MLP do not share
        x = self.sublayer(x, attention, norm)
        self.sublayer_index = 1
        return self.sublayer(x, mlp, norm)


class Pre(Placement):
    """The norm opens each branch (GPT-2, Llama; Xiong et al. 2020)."""

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        return x + f(norm(x))


class Post(Placement):
    """The norm sits on the residual path (Vaswani et al. 2017)."""

    final_norm = False

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        return norm(x + f(x))


class Sandwich(Placement):
    """A norm at both ends of each branch (CogView, Gemma 2; also called Peri-LN)."""

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        return x + norm(f(norm(x)))


class BranchPost(Placement):
    """The norm closes each branch (Swin v2; OLMo 2's meaning of post-norm)."""

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        return x + norm(f(x))


class DeepNorm(Placement):
    """Post-norm with a heavier skip and a smaller init (Wang et al. 2022)."""

    final_norm = False
    init = "deepnorm"

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        return norm((2 * self.depth) ** 0.25 * x + f(x))


class Mix(Placement):
    """Post-norm in the lowest quarter of the blocks, pre-norm above (Mix-LN)."""

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        if self.number <= max(1, self.depth // 4):
            return norm(x + f(x))
        return x + f(norm(x))


class ScaledPre(Placement):
    """Pre-norm whose higher blocks get a smaller input (LayerNorm Scaling)."""

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        return x + f(norm(x) / math.sqrt(self.number))


class Keel(Placement):
    """Post-norm with a very heavy skip and a norm on the branch too (Keel).

    Its versions differ on which outer norms the first block drops. This one keeps both.
    """

    final_norm = False

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        skip_weight = 1 if self.number == 1 else 2 * self.depth
        return norm(skip_weight * x + f(norm(x)))


class ReZero(Placement):
    """No norms: a learned gate per block opens the branches from zero (ReZero)."""

    final_norm = False
    learns: ClassVar[Mapping[str, float]] = {"gate": 0.0}

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        return x + self.learned["gate"] * f(x)


class Parallel(Placement):
    """One norm feeds attention and the MLP side by side (GPT-J)."""

    def block(self, x: Stream, attention: Layer, mlp: Layer, norm: Layer) -> Stream:
        h = norm(x)
        return x + attention(h) + mlp(h)


class BottomToTop(Placement):
    """Post-norm with a second skip, past all but the block's last norm (B2T connection).

    As in the authors' code, without their rescaled init for very deep models.
    """

    final_norm = False

    def block(self, x: Stream, attention: Layer, mlp: Layer, norm: Layer) -> Stream:
        h = norm(x + attention(x))
        return norm(x + h + mlp(h))


class Hybrid(Placement):
    """Normalized queries, keys and values, and one norm on the residual path (HybridNorm).

    The paper's main rule, with no special first block.
    """

    init = "gpt2"
    qkv_norm = True

    def block(self, x: Stream, attention: Layer, mlp: Layer, norm: Layer) -> Stream:
        h = norm(x + attention(x))
        return h + mlp(h)


class Admin(Placement):
    """Post-norm with a learned skip, which starts as large as all branches below it (Admin).

    As in the authors' code, one pass at init sets the weights. The first also scales the embeddings
    to the unit variance that theirs have.
    """

    final_norm = False
    init = "xavier"
    profiled = True  # by model/init.py; else every skip starts at 1

    def setup(self, width: int) -> None:
        self.w = _vectors(width, 1.0)

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        u = f(x)  # first, since profiling sets the weight as the branch ends
        return norm(self.w[self.sublayer_index] * x + u)


class LayerScale(Placement):
    """Pre-norm with a learned gain for each channel of each branch, from small (CaiT).

    The start is the paper's for up to 18 blocks. For 24 it takes 1e-5.
    """

    start = 0.1

    def setup(self, width: int) -> None:
        self.g = _vectors(width, self.start)

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        return x + self.g[self.sublayer_index] * f(norm(x))


def _vectors(width: int, start: float) -> list[Any]:
    """One for attention, and one for the MLP."""
    import torch  # only now: studies are planned without it

    return [torch.nn.Parameter(torch.full((width,), float(start))) for _ in range(2)]
