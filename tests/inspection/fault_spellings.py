"""Model-labelled cases: wiring faults with their sound twins, and sound look-alikes."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

B, T, D, H, V, DEPTH = 3, 10, 32, 2, 50, 3
INF = float("inf")


class Fn(nn.Module):
    """A module whose forward is `fn(self, ...)` and whose attributes are `parts`."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.fn(self, *args)


def tokens():
    return torch.randint(1, V, (B, T))


def future():
    return torch.ones(T, T, dtype=torch.bool).triu(1)


def scores(q, k):
    return q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5


def masked(mask):
    return lambda q, k, v: mask(scores(q, k)).softmax(-1) @ v


def sdpa(mask):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, attn_mask=mask())


def pre_norm(m, x):
    x = x + m.attn(m.n1(x))
    return x + m.mlp(m.n2(x))


def post_norm(m, x, alpha=1):
    x = m.n1(alpha * x + m.attn(x))
    return m.n2(alpha * x + m.mlp(x))


def transformer(
    embed=lambda m, ids: m.tok(ids) + m.pos.weight,
    split=lambda x: x.reshape(-1, T, H, D // H).transpose(1, 2),
    attend=lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    merge=lambda y: y.transpose(1, 2).reshape(-1, T, D),
    norm=lambda: nn.LayerNorm(D),
    act=nn.GELU,
    block=pre_norm,
    block_parts=dict,
    finish=lambda m, x: m.head(m.last(x)),
    parts=dict,
    init=lambda m: None,
):
    """A causal pre-norm language model and its inputs; each argument replaces one piece."""

    def attention(m, x):
        return m.out(merge(attend(split(m.q(x)), split(m.k(x)), split(m.v(x)))))

    def layer():
        attn = Fn(attention, **{name: nn.Linear(D, D) for name in ("q", "k", "v", "out")})
        mlp = nn.Sequential(nn.Linear(D, 2 * D), act(), nn.Linear(2 * D, D))
        return Fn(block, n1=norm(), attn=attn, n2=norm(), mlp=mlp, **block_parts())

    def forward(m, ids):
        return finish(m, m.blocks(embed(m, ids)))

    members = {
        "tok": nn.Embedding(V, D),
        "pos": nn.Embedding(T, D),
        "blocks": nn.Sequential(*(layer() for _ in range(DEPTH))),
        "last": norm(),
        "head": nn.Linear(D, V),
    }
    model = Fn(forward, **members | parts())
    with torch.no_grad():
        init(model)
    return model, tokens()


def swap(piece, faulty, sound, **shared):
    return lambda is_faulty: transformer(**{piece: faulty if is_faulty else sound}, **shared)


def flag(piece, fn, **shared):
    """Like `swap`, for one function that takes `is_faulty` as its first argument."""
    return swap(piece, partial(fn, True), partial(fn, False), **shared)


def custom_norm(fn):
    return lambda: Fn(lambda m, x: fn(x) * m.gain, gain=nn.Parameter(torch.ones(D)))


def positions_by_row(bad, m, ids):
    table = m.pos.weight.unsqueeze(1)
    return m.tok(ids) + (table[: ids.size(0)] if bad else table.transpose(0, 1))


def heads_first_merge(bad, y):
    y = y.transpose(0, 1).contiguous()
    y = y.view(-1, H, T, D // H) if bad else y.transpose(0, 1)
    return y.transpose(1, 2).reshape(-1, T, D)


def attention_pool(bad, m, x):
    x = m.last(x)
    return m.head((m.score(x).softmax(0 if bad else 1) * x).sum(1))


def lstm_stem(bad):
    return {"rnn": nn.LSTM(D, D, batch_first=not bad)}


def conv_stem(bad, m, ids):
    x = m.tok(ids) + m.pos.weight
    return x + m.conv(F.pad(x.transpose(1, 2), (1, 1) if bad else (2, 0))).transpose(1, 2)


def epsilon_underflows(bad):
    def embed(m, ids):
        x = m.tok(ids) * (ids != 0).unsqueeze(-1)
        return F.normalize(x, dim=-1, eps=1e-12 if bad else 1e-2) + m.pos.weight

    model, ids = transformer(embed=embed)
    ids[0, -3:] = 0
    return model.half(), ids


def distance_attention(bad, q, k, v):
    squared = (q.unsqueeze(-2) - q.unsqueeze(-3)).square().sum(-1)
    s = scores(q, k) - (squared if bad else squared + 1e-6).sqrt()
    return s.masked_fill(future(), -INF).softmax(-1) @ v


def soft_root(bad, m, x):
    return torch.where(x > 0, (x if bad else x.clamp(min=0)).sqrt().log1p(), x)


def probabilities(bad, m, x):
    z = m.head(m.last(x))
    e = (z - z.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True) if bad else z


def in_a_dict(bad, m, x):
    x = m.last(x)
    z = m.head(x)
    return {"logits": z.log_softmax(-1).exp() if bad else z, "hidden": x}


def classifier(bad):
    return {"head": nn.Sequential(nn.Linear(D, 5), nn.Softmax(1) if bad else nn.Identity())}


def segmenter(bad):
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(), nn.Conv2d(8, 5, 1)]
    return nn.Sequential(*layers, *[nn.Softmax2d()] * bad), torch.randn(B, 3, 6, 6)


def tied(bad, m):
    m.head.weight = m.tok.weight
    if not bad:
        m.tok.weight.normal_(std=0.02)


def randn_head(bad):
    return {"head": nn.Parameter(torch.randn(D, V) * (1 if bad else D**-0.5))}


def cosine_head(bad, m, x):
    w = F.normalize(m.head.weight, dim=-1)
    return F.linear(m.last(x) if bad else F.normalize(m.last(x), dim=-1), w) / 0.2


def by_variance(bad, x):
    var = x.var(-1, keepdim=True, unbiased=False) + 1e-5
    return (x - x.mean(-1, keepdim=True)) / (var if bad else var.sqrt())


def no_brackets(bad, x):
    mean, std = x.mean(-1, keepdim=True), x.std(-1, keepdim=True) + 1e-5
    return x - mean / std if bad else (x - mean) / std


def gain_without_offset(bad):
    def forward(m, x):
        return F.rms_norm(x, (D,), eps=1e-6) * (m.weight if bad else 1 + m.weight)

    return Fn(forward, weight=nn.Parameter(torch.zeros(D)))


def norm_after_head(bad):
    end = [nn.Linear(D, 1), nn.LayerNorm(1)] if bad else [nn.LayerNorm(D), nn.Linear(D, 1)]
    return nn.Sequential(nn.Linear(6, D), nn.ReLU(), *end), torch.randn(B, 6)


def stale_residual(bad, m, x):
    residual = x
    x = residual + m.attn(m.n1(x))
    if not bad:
        residual = x
    return residual + m.mlp(m.n2(x))


def stale_post_norm(bad, m, x):
    h = m.n1(x + m.attn(x))
    return m.n2(torch.add(m.mlp(h), x if bad else h))


def stale_third(bad, m, x):
    a = x + m.attn(m.n1(x))
    b = a + m.mix(m.n3(a))
    return (a if bad else b) + m.mlp(m.n2(b))


def third_sublayer():
    return {
        "n3": nn.LayerNorm(D),
        "mix": nn.Sequential(nn.Linear(D, D), nn.GELU(), nn.Linear(D, D)),
    }


def parallel_branches(bad, m, x):
    a, f = x + m.attn(m.n1(x)), m.mlp(m.n2(x))
    return a + (x + f if bad else f)


def skip_at_the_end_too(bad, m, x):
    h = x + m.attn(m.n1(x))
    out = h + m.mlp(m.n2(h))
    return out + x if bad else out


def skip_inside_too(bad, m, x):
    def feed_forward(h):
        y = m.mlp(m.n2(h))
        return F.dropout(y, 0.0).add(h) if bad else y

    x = x + m.attn(m.n1(x))
    return x + feed_forward(x)


def cast_parameter(bad):
    table = torch.randn(T, D, dtype=torch.float64)
    return {"pos": nn.Parameter(table).to(torch.float32) if bad else nn.Parameter(table.float())}


def dict_of_heads(bad):
    heads = {"next": nn.Linear(D, V)}
    return {"head": heads if bad else nn.ModuleDict(heads)}


def bare_tensor(bad):
    scale = torch.ones(D, requires_grad=True)
    return {"scale": scale if bad else nn.Parameter(scale)}


def layer_made_in_forward(bad, m, x):
    x = m.last(x)
    return m.head(F.gelu((nn.Linear(D, D) if bad else m.proj)(x)))


def scaled(m, x):
    x = x + m.scale * m.attn(m.n1(x))
    return x + m.scale * m.mlp(m.n2(x))


def relu_then_dropout(bad):
    return nn.Sequential(nn.ReLU(), nn.Dropout(0.1, inplace=bad))


def mask_again(bad, q, k, v):
    p = scores(q, k).masked_fill(future(), -INF).softmax(-1)
    return (p.masked_fill_(future(), 0) if bad else p.masked_fill(future(), 0)) @ v


def unit_keys(bad, q, k, v):
    k = k.clone()
    k /= (k if bad else k.clone()).norm(dim=-1, keepdim=True)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def floor_divided(bad, q, k, v):
    s = q @ k.transpose(-1, -2)
    return (s // 4 if bad else s / 4).masked_fill(future(), -INF).softmax(-1) @ v


def pooled(m, x):
    return m.head(m.last(x).mean(1))


full = F.scaled_dot_product_attention
causal = masked(lambda s: s.masked_fill(future(), -INF))

_BY_CODE = {
    "mixes-batch": {
        "positions-by-row": flag("embed", positions_by_row),
        "heads-viewed-as-rows": flag("merge", heads_first_merge),
        "pooling-softmax-over-rows": flag(
            "finish", attention_pool, attend=full, parts=lambda: {"score": nn.Linear(D, 1)}
        ),
        "time-first-lstm": flag(
            "parts", lstm_stem, embed=lambda m, ids: m.rnn(m.tok(ids) + m.pos.weight)[0]
        ),
    },
    "mask-leaks": {
        "float-mask-added": swap(
            "attend", sdpa(lambda: (~future()).float()), sdpa(lambda: ~future())
        ),
        "mask-transposed": swap(
            "attend", masked(lambda s: s.masked_fill(future().T, -INF)), causal
        ),
        "heads-split-by-view": swap(
            "split",
            lambda x: x.view(-1, H, T, D // H),
            lambda x: x.view(-1, T, H, D // H).transpose(1, 2),
        ),
        "centred-convolution": flag("embed", conv_stem, parts=lambda: {"conv": nn.Conv1d(D, D, 3)}),
    },
    "non-finite": {
        "zero-times-infinity": swap("attend", masked(lambda s: s + future() * -INF), causal),
        "epsilon-underflows-in-float16": epsilon_underflows,
        "root-of-zero-distance": flag("attend", distance_attention),
        "where-hides-a-root": flag("act", lambda bad: Fn(partial(soft_root, bad))),
    },
    "output-is-softmax": {
        "softmax-written-out": flag("finish", probabilities),
        "probabilities-in-a-dict": flag("finish", in_a_dict),
        "softmax-in-the-head": flag("parts", classifier, attend=full, finish=pooled),
        "softmax-over-channels": segmenter,
    },
    "logits-too-large": {
        "tied-to-unit-embeddings": flag("init", tied),
        "randn-head": flag("parts", randn_head, finish=lambda m, x: m.last(x) @ m.head),
        "temperature-without-unit-features": flag("finish", cosine_head),
    },
    "broken-norm": {
        "divides-by-variance": flag("norm", lambda bad: custom_norm(partial(by_variance, bad))()),
        "brackets-missing": flag("norm", lambda bad: custom_norm(partial(no_brackets, bad))()),
        "zero-gain-without-offset": flag("norm", gain_without_offset),
        "norm-after-scalar-head": norm_after_head,
    },
    "skip-bypasses-sublayer": {
        "residual-not-updated": flag("block", stale_residual),
        "post-norm-adds-the-input": flag("block", stale_post_norm, finish=lambda m, x: m.head(x)),
        "third-sublayer-skips-second": flag("block", stale_third, block_parts=third_sublayer),
    },
    "skip-counted-twice": {
        "parallel-branches-each-skip": flag("block", parallel_branches),
        "input-added-again": flag("block", skip_at_the_end_too),
        "sublayer-has-its-own-skip": flag("block", skip_inside_too),
    },
    "unregistered-weights": {
        "parameter-then-cast": flag("parts", cast_parameter, embed=lambda m, i: m.tok(i) + m.pos),
        "dict-of-heads": flag(
            "parts", dict_of_heads, finish=lambda m, x: m.head["next"](m.last(x))
        ),
        "tensor-that-requires-grad": flag("block_parts", bare_tensor, block=scaled),
        "layer-made-in-forward": flag(
            "finish", layer_made_in_forward, parts=lambda: {"proj": nn.Linear(D, D)}
        ),
    },
    "backward-fails": {
        "in-place-dropout-after-relu": flag("act", relu_then_dropout),
        "softmax-masked-in-place": flag("attend", mask_again),
        "keys-divided-in-place": flag("attend", unit_keys),
        "floor-division": flag("attend", floor_divided),
    },
}

FAULTS: dict[str, tuple[str, Callable]] = {
    name: (code, build) for code, builds in _BY_CODE.items() for name, build in builds.items()
}


def time_first():
    layers = [nn.TransformerEncoderLayer(D, H, 2 * D, 0.0) for _ in range(2)]
    return nn.Sequential(nn.Embedding(V, D), *layers, nn.Linear(D, V)), tokens().T.contiguous()


def conv(inputs=8):
    return nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8))


def resnet(gain=1.0, has_gate=False):
    def forward(m, x):
        y = m.second(m.first(x).relu())
        return (x + (y * m.gate(y.mean((2, 3), keepdim=True)) if has_gate else y)).relu()

    blocks = [Fn(forward, first=conv(), second=conv()) for _ in range(DEPTH)]
    for block in blocks:
        nn.init.constant_(block.second[1].weight, gain)
        if has_gate:
            block.gate = nn.Sequential(
                nn.Conv2d(8, 4, 1), nn.SiLU(), nn.Conv2d(4, 8, 1), nn.Sigmoid()
            )
    end = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)]
    return nn.Sequential(conv(3), nn.ReLU(), *blocks, *end), torch.randn(B, 3, 6, 6)


def two_towers():
    def forward(m, images, ids):
        return F.normalize(m.image(images)) @ F.normalize(m.text(ids)).T / 0.07

    text, ids = transformer(finish=pooled)
    image = nn.Sequential(nn.Linear(12, D), nn.GELU(), nn.LayerNorm(D), nn.Linear(D, V))
    return Fn(forward, image=image, text=text), (torch.randn(B, 12), ids)


def with_attention_weights(m, x):
    y, weights = m.read(*[m.n(x)] * 3, attn_mask=future())
    return m.head(m.last(x + y)), weights


def unet():
    def forward(m, x):
        fine = m.stem(x).relu()
        coarse = m.down(F.max_pool2d(fine, 2)).relu()
        x = coarse + F.interpolate(m.middle(F.max_pool2d(coarse, 2)).relu(), scale_factor=2)
        return m.head(fine + F.interpolate(m.up(x).relu(), scale_factor=2))

    model = Fn(
        forward, stem=conv(3), down=conv(), middle=conv(), up=conv(), head=nn.Conv2d(8, 5, 1)
    )
    return model, torch.randn(B, 3, 8, 8)


def regression():
    model = Fn(lambda m, x: m.body(x) * 5e4 + 2e5, body=norm_after_head(False)[0])
    return model, torch.randn(B, 6)


SOUND: dict[str, Callable] = {
    "time-first": time_first,
    "batch-norm": resnet,
    "zero-last-gain": partial(resnet, gain=0.0),
    "squeeze-and-excite": partial(resnet, has_gate=True),
    "similarity-matrix": two_towers,
    "bidirectional": partial(transformer, attend=full),
    "prefix-lm": partial(transformer, attend=sdpa(lambda: ~future() | (torch.arange(T) < 4))),
    "log-softmax": partial(transformer, finish=lambda m, x: m.head(m.last(x)).log_softmax(-1)),
    "attention-weights-returned": partial(
        transformer,
        finish=with_attention_weights,
        parts=lambda: {"n": nn.LayerNorm(D), "read": nn.MultiheadAttention(D, H, batch_first=True)},
    ),
    "banned-token": partial(
        transformer, finish=lambda m, x: m.head(m.last(x)).masked_fill(torch.arange(V) == 0, -INF)
    ),
    "layer-scale": partial(
        transformer,
        block=scaled,
        block_parts=lambda: {"scale": nn.Parameter(torch.full((D,), 1e-5))},
    ),
    "deepnorm-weight-of-two": partial(
        transformer, block=partial(post_norm, alpha=2), finish=lambda m, x: m.head(x)
    ),
    "long-skip": unet,
    "large-regression-outputs": regression,
}
