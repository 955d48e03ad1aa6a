"""The placements that carry several residual streams, and the name of every built-in one."""

import math

from normlab.model.placements import rules
from normlab.model.placements.rules import Layer, Placement, Stream


class ResiDual(Placement):
    """A post-norm stream, and a second one that sums the branches (ResiDual)."""

    final_norm = False

    def enter(self, x: Stream) -> Stream:
        return x, x

    def sublayer(self, state: Stream, f: Layer, norm: Layer) -> Stream:
        x, y = state
        u = f(x)
        return norm(x + u), y + u

    def leave(self, state: Stream, norm: Layer) -> Stream:
        x, y = state
        return x + norm(y)


class Siamese(Placement):
    """A post-norm and a pre-norm stream that both feed, and get, every branch (SiameseNorm).

    As in the authors' code for DeiT.
    """

    def enter(self, x: Stream) -> Stream:
        return x, x

    def sublayer(self, state: Stream, f: Layer, norm: Layer) -> Stream:
        x, y = norm(state[0]), state[1]
        u = f(norm(x + norm(y)))
        return x + u / math.sqrt(2 * self.number), y + u

    def leave(self, state: Stream, norm: Layer) -> Stream:
        x, y = state
        return norm(x) + norm(y)


class Hyper(Placement):
    """Several streams, read, mixed and written by each token's own weights (Hyper-connections).

    The paper's dynamic form, without its scaling of the output layers at init.
    """

    streams = 4

    def setup(self, width: int) -> None:
        from normlab.model.placements.connections import HyperConnection  # needs torch

        layers = (2 * self.number - 2, 2 * self.number - 1)
        self.connect = [HyperConnection(width, self.streams, layer) for layer in layers]

    def enter(self, x: Stream) -> Stream:
        return x.unsqueeze(2).repeat(1, 1, self.streams, 1)  # (b, t, streams, d)

    def sublayer(self, x: Stream, f: Layer, norm: Layer) -> Stream:
        read, mix, write = self.connect[self.sublayer_index](x)
        return mix @ x + write * f(norm((read * x).sum(2))).unsqueeze(2)

    def leave(self, state: Stream, norm: Layer) -> Stream:
        return state.sum(2)


class ManifoldHyper(Hyper):
    """Hyper-connections whose mixing is doubly stochastic, so that it never amplifies (mHC).

    The paper's equations, with the init of DeepSeek-V4 in transformers.
    """

    iterations = 20

    def setup(self, width: int) -> None:
        from normlab.model.placements.connections import ManifoldConnection  # needs torch

        made = (ManifoldConnection(width, self.streams, self.iterations) for _ in range(2))
        self.connect = list(made)  # type: ignore[arg-type]


BUILT_IN: dict[str, type[rules.Placement]] = {
    "pre": rules.Pre,
    "post": rules.Post,
    "sandwich": rules.Sandwich,
    "branch-post": rules.BranchPost,
    "deepnorm": rules.DeepNorm,
    "mix": rules.Mix,
    "scaled-pre": rules.ScaledPre,
    "keel": rules.Keel,
    "rezero": rules.ReZero,
    "parallel": rules.Parallel,
    "b2t": rules.BottomToTop,
    "hybrid": rules.Hybrid,
    "admin": rules.Admin,
    "layerscale": rules.LayerScale,
    "resi-dual": ResiDual,
    "siamese": Siamese,
    "hyper": Hyper,
    "mhc": ManifoldHyper,
}
