"""The placements that have a name."""

from normlab.model.placements import rules, streams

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
    "resi-dual": streams.ResiDual,
    "siamese": streams.Siamese,
    "hyper": streams.Hyper,
    "mhc": streams.ManifoldHyper,
}
