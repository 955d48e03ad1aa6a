"""Long runs for the watcher: what people plan in the middle of one, and what goes wrong there."""

import copy
import functools
import inspect
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional
from watch_families import ANGLES, SIDE, hub_model, vision

STEPS, WARMUP, WIDTH, LETTERS = 1500, 100, 32, 128
PLANNED = ("restarts", "new data", "longer", "unfreezing", "epochs", "noisy", "tiny batches")
# Each fault, with the causes that a finding may rightly give.
FAULTS = {
    "rate jump": {"rate"},
    "rate burst": {"rate"},
    "rate climb": {"rate", "logits"},
    "bad shard": {"batch"},
    "wild batch": {"gradient"},
    "stale weights": {"weights"},
    "NaN": {"non-finite"},
}


@functools.cache
def texts():
    """Prose, and as another data set, Python source."""
    sources = " ".join(topics.values()), "".join(map(inspect.getsource, (inspect, random, copy)))
    return [
        torch.tensor(list(" ".join(text.split()).encode("ascii", "ignore"))) for text in sources
    ]


def text(draw, rows, is_new, is_longer):
    letters, length = texts()[is_new], 32 if is_longer else 16
    starts = torch.randint(len(letters) - length - 1, (rows, 1), generator=draw)
    windows = letters[starts + torch.arange(length + 1)]
    return windows[:, :-1], windows[:, 1:]


def bars(draw, rows, is_new, is_longer):
    """The new pictures are noisier, and have dark bars among them."""
    pictures, labels = vision(None, rows * (1 + is_longer)).batch(draw, False)
    if is_new:
        signs = 1 - 2 * (torch.rand(len(labels), 1, 1, 1, generator=draw) < 0.3)
        pictures = signs * pictures + 0.3 * torch.randn(pictures.shape, generator=draw)
    return pictures, labels


def topics_of(draw, rows, is_new, is_longer):
    """A third of the words tell the class. The new documents use other words for it."""
    labels, shape = torch.randint(4, (rows,), generator=draw), (rows, 24 if is_longer else 12)
    own = 64 * is_new + 16 * labels[:, None] + torch.randint(16, shape, generator=draw)
    common = torch.randint(64 * (1 + is_new), shape, generator=draw)
    return torch.where(torch.rand(shape, generator=draw) < 0.35, own, common), labels


def curve(draw, rows, is_new, is_longer):
    x = torch.randn(rows * (1 + is_longer), 8, generator=draw) * (1 + is_new) + is_new
    y = torch.stack([x[:, 0].sin() + x[:, 1], x[:, 2] * x[:, 3].tanh(), x[:, 4].abs()], 1)
    return x, y + 0.1 * torch.randn(y.shape, generator=draw)


def denoising(draw, rows, is_new, is_longer):
    clean = torch.randn(2, 8, 12, 8, generator=torch.Generator().manual_seed(0))[int(is_new)]
    clean = clean[torch.randint(8, (rows,), generator=draw), : 12 if is_longer else 8]
    noise, time = (torch.randn(clean.shape, generator=draw), torch.rand(rows, 1, 1, generator=draw))
    mixed = (1 - time) * clean + time * noise
    return torch.cat([mixed, time.expand(-1, mixed.shape[1], 1)], -1), noise - clean


class Transformer(nn.Module):
    def __init__(self, stem, outputs, is_pre, dropout=0.0, is_causal=False, pools=False):
        super().__init__()
        self.stem, self.is_causal, self.pools = stem, is_causal, pools
        self.positions = nn.Parameter(0.2 * torch.randn(32, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 2, 2 * WIDTH, dropout, batch_first=True, norm_first=is_pre
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, outputs))

    def forward(self, x):
        x = self.stem(x)
        x = x.flatten(2).mT if x.ndim == 4 else x
        x = x + self.positions[: x.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        for block in self.blocks:
            x = block(x, mask if self.is_causal else None)
        return self.head(x.mean(1) if self.pools else x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.head = nn.Embedding(LETTERS, WIDTH), nn.Linear(64, LETTERS)
        self.lstm = nn.LSTM(WIDTH, 64, batch_first=True)

    def forward(self, x):
        return self.head(self.lstm(self.letters(x))[0])


def perceptron():
    layers = (nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(3))
    return nn.Sequential(nn.Linear(8, 64), nn.Sequential(*layers), nn.Linear(64, 3))


def convolutions():
    def stage(inputs, stride):
        return nn.Sequential(nn.Conv2d(inputs, 16, 3, stride, 1), nn.BatchNorm2d(16), nn.ReLU())

    stages = nn.Sequential(stage(1, 2), stage(16, 2), stage(16, 1))
    return nn.Sequential(stages, nn.Flatten(), nn.Linear(SIDE**2, ANGLES))


def small(head, kind, **fields):
    shape = {"vocab_size": LETTERS, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
    return hub_model(head, kind, **shape, num_hidden_layers=2, **fields)


@dataclass(frozen=True)
class Family:
    model: Callable
    data: Callable
    lr: float
    optimizer: Callable = torch.optim.AdamW
    clips: bool = True


_SGD = functools.partial(torch.optim.SGD, momentum=0.9)
FITTED = {
    "pre-norm language model": Family(
        lambda: Transformer(nn.Embedding(LETTERS, WIDTH), LETTERS, True, is_causal=True), text, 5e-3
    ),
    "post-norm vision": Family(
        lambda: Transformer(nn.Conv2d(1, WIDTH, 4, 4), ANGLES, False, 0.1, pools=True), bars, 2e-3
    ),
    "MLP regression": Family(perceptron, curve, 2e-2, _SGD, clips=False),
    "BERT classifier": Family(
        lambda: small("SequenceClassification", "bert", num_labels=4), topics_of, 1e-3
    ),
}
HELD_OUT = {
    "Llama": Family(lambda: small("CausalLM", "llama", num_key_value_heads=1), text, 4e-3),
    "LSTM language model": Family(Recurrent, text, 5e-3, torch.optim.RMSprop, clips=False),
    "CNN": Family(convolutions, bars, 3e-2, _SGD, clips=False),
    "flow matching": Family(lambda: Transformer(nn.Linear(9, WIDTH), 8, True), denoising, 4e-3),
}


def loss_of(model, x, y):
    output = model(x)
    output = getattr(output, "logits", output)
    if y.is_floating_point():
        return functional.mse_loss(output, y)
    return functional.cross_entropy(output.flatten(0, -2), y.flatten())


def share_of_peak(plan, step, event):
    """A warmup and a cosine decay to a tenth, with whatever the plan does to it."""
    period = event if plan == "restarts" else STEPS
    floor = 0.02 if plan == "restarts" else 0.1
    decay = floor + (1 - floor) * math.cos(math.pi * (step % period) / period / 2) ** 2
    since = step - event
    factor = {
        "rate jump": 100 if since >= 0 else 1,
        "rate burst": 300 if 0 <= since < 10 else 1,
        "rate climb": 1.012 ** max(0, since),
        "tiny batches": 0.3,
    }
    return min(1, (step + 1) / WARMUP) * decay * factor.get(plan, 1)


def train(family, plan, event, seed):
    """Returns the validation loss before every tenth update, on clean data of the present kind."""
    torch.manual_seed(seed)
    model, draw = family.model().train(), torch.Generator().manual_seed(seed)
    fresh, weights, validation = copy.deepcopy(model.state_dict()), [*model.parameters()], {}
    optimizer = family.optimizer(weights, family.lr)
    for weight in weights[1 : len(weights) // 2] if plan == "unfreezing" else ():
        weight.requires_grad_(False)
    for step in range(STEPS + 1):
        is_after = step >= event
        kind = (is_after and plan == "new data", is_after and plan == "longer")
        if step == event:
            model.requires_grad_(True)
            model.load_state_dict(fresh if plan == "stale weights" else model.state_dict())
        if step % 10 == 0:
            validation[step] = _validated(model, family.data, kind)
        if plan == "epochs":  # 150 batches, in a new order each time
            order = random.Random(step // 150).sample(range(150), 150)
            draw.manual_seed(order[step % 150])
        x, y = family.data(draw, 2 if plan == "tiny batches" else 16, *kind)
        is_noise = plan == "noisy" and torch.rand((), generator=draw) < 0.04
        if is_noise or (is_after and plan == "bad shard"):
            y = y[torch.randperm(len(y), generator=draw)]
        is_fault = step == event
        factor = {"wild batch": 1e4, "NaN": math.nan}.get(plan, 1.0) if is_fault else 1.0
        (loss_of(model, x, y) * factor).backward()
        if family.clips and plan != "wild batch":
            nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.param_groups[0]["lr"] = family.lr * share_of_peak(plan, step, event)
        optimizer.step()
        optimizer.zero_grad()
    return validation


@torch.no_grad()
def _validated(model, data, kind):
    batch = data(torch.Generator().manual_seed(999), 64, *kind)
    loss = loss_of(model.eval(), *batch).item()
    model.train()
    return loss if math.isfinite(loss) else math.inf
