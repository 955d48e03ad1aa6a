"""The weights with which hyper-connections read, mix and write their n streams.

Both layers take the streams (b, t, n, d), and return `read` (b, t, n, 1), `mix` (b, t, n, n) and
`write` (b, t, n, 1). Static weights are stored flat, which spares them weight decay.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

_FIRST_SCALE = 0.01  # of the part that depends on the token


class HyperConnection(nn.Module):
    """The dynamic form of arXiv 2409.19606. It starts as pre-norm, each layer on one stream."""

    def __init__(self, width: int, streams: int, layer: int) -> None:
        super().__init__()
        identity = torch.eye(streams)
        columns = [identity[:, [layer % streams]], identity, torch.ones(streams, 1)]
        self.static = nn.Parameter(torch.cat(columns, dim=1).flatten())
        self.dynamic = nn.Parameter(torch.zeros(streams + 2, width))
        self.scales = nn.Parameter(torch.full((2,), _FIRST_SCALE))  # to read and mix; to write
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        n = x.shape[2]
        scales = torch.cat([self.scales[:1].expand(n + 1), self.scales[1:]])
        dynamic = functional.linear(self.norm(x), self.dynamic).tanh()
        read, mix, write = (self.static.view(n, -1) + scales * dynamic).split([1, n, 1], dim=-1)
        return read, mix.mT.contiguous(), write


class ManifoldConnection(nn.Module):
    """arXiv 2512.24880: gates to read and write, and a mix from Sinkhorn-Knopp iterations."""

    def __init__(self, width: int, streams: int, iterations: int) -> None:
        super().__init__()
        self.iterations, self.sizes = iterations, [streams, streams, streams**2]
        self.static = nn.Parameter(torch.zeros(sum(self.sizes)))
        self.dynamic = nn.Parameter(0.02 * torch.randn(sum(self.sizes), streams * width))
        self.scales = nn.Parameter(torch.full((3,), _FIRST_SCALE))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        b, t, n, d = x.shape
        tokens = functional.rms_norm(x.reshape(b * t, n * d), [n * d], eps=1e-6)
        # With the tokens last, the many small sums below are vectorized.
        dynamic = (self.dynamic @ tokens.T).float().split(self.sizes)
        parts = zip(self.static[:, None].split(self.sizes), self.scales, dynamic, strict=True)
        read, write, mix = (static + scale * own for static, scale, own in parts)
        mix = mix.view(n, n, -1)
        for dim in (1, 0) * self.iterations:  # in logarithms, where nothing overflows
            mix = mix.log_softmax(dim)
        return (
            read.sigmoid().T.reshape(b, t, n, 1),
            mix.exp().permute(2, 1, 0).reshape(b, t, n, n).contiguous(),
            2 * write.sigmoid().T.reshape(b, t, n, 1),
        )
