"""A scheme of your own: a post-norm stream, and a second one that collects gated branches."""

import torch
from torch import nn

from normlab import Placement


class TwoStreams(Placement):
    alpha = 1.0  # a study can vary this as model.placement_args.alpha

    def setup(self, width):
        self.gate = nn.Linear(width, width)

    def enter(self, x):
        return x, x

    def sublayer(self, state, f, norm):
        x, y = state
        u = f(x)
        return norm(x + u), y + torch.sigmoid(self.gate(x)) * u

    def leave(self, state, norm):
        x, y = state
        return x + self.alpha * norm(y)
