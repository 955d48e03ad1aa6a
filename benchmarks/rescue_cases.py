"""Scripts that lose their run, and scripts that do not, for the benchmark of `--rescue`."""

import functools
import hashlib
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

import late_cases as late
import torch
import transformers
from torch import nn
from watch_families import ANGLES, SIDE, Problem, classification, hub_model

WIDTH, LETTERS = late.WIDTH, late.LETTERS
_ADAMW = functools.partial(torch.optim.AdamW, fused=True)


@dataclass(frozen=True)
class Script:
    """What a user has written. The advice of a rescue changes these fields."""

    lr: float
    warmup: int
    clip: float | None
    event: str = ""  # what happens a little after half way
    seed: int = 0
    cap: float = math.inf  # on the rate
    checks_gradient: bool = False  # and skips the update if it is not finite
    checks_input: bool = False


@dataclass(frozen=True)
class Family:
    build: Callable  # a Problem
    rates: tuple  # of the grid in which the best fixed rate and warmup are found
    optimizer: Callable = _ADAMW
    clip: float | None = 1.0
    steps: int = 500


def on(data, model):
    def build():
        _, labels = data(torch.Generator().manual_seed(1), 4096, False, False)
        if labels.is_floating_point():
            blind = labels.var(0).mean()
        else:
            blind = torch.special.entr(labels.flatten().bincount() / labels.numel()).sum()
        return Problem(
            model(),
            lambda draw, _: data(draw, 16, False, False),
            lambda model, batch: late.loss_of(model, *batch),
            float(blind),
        )

    return build


def stack(depth, stem, outputs, is_pre, **options):
    def build():
        model = late.Transformer(stem(), outputs, is_pre, **options)
        more = (late.Transformer(None, 1, is_pre).blocks[0] for _ in range(depth - 2))
        model.blocks.extend(more)
        return model

    return build


def hub(head, kind, depth, **fields):
    shape = {"vocab_size": LETTERS, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
    return lambda: hub_model(head, kind, **shape | {"num_hidden_layers": depth} | fields)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(LETTERS, WIDTH), nn.Linear(WIDTH, 4)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.head(self.gru(self.words(x))[0].mean(1))


def fine_tune(name, **fields):
    """Its embeddings are frozen."""

    def build():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=4, ignore_mismatched_sizes=True, **fields
        )
        model.base_model.embeddings.requires_grad_(False)
        options = {"padding": True, "truncation": True, "max_length": 12, "return_tensors": "pt"}
        return classification(model, functools.partial(tokenizer, **options), rows=8)

    return Family(build, (3e-5, 1e-4, 3e-4), steps=200)


_letters = functools.partial(nn.Embedding, LETTERS, WIDTH)
_patches = functools.partial(nn.Conv2d, 1, WIDTH, 4, 4)
_SGD = functools.partial(torch.optim.SGD, momentum=0.9)
_RATES = (1e-3, 3e-3, 1e-2, 3e-2)
_LOW_RATES = (3e-4, 1e-3, 3e-3, 1e-2)
_SGD_RATES = (1e-2, 3e-2, 0.1, 0.3)
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_PICTURES = {"image_size": SIDE, "patch_size": 4, "num_channels": 1, "num_labels": ANGLES}
_GPT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_OPT = {"ffn_dim": 2 * WIDTH, "word_embed_proj_dim": WIDTH, "do_layer_norm_before": False}

FITTED = {
    "post-norm language model": Family(
        on(late.text, stack(6, _letters, LETTERS, False, is_causal=True)), _RATES
    ),
    "pre-norm language model": Family(
        on(late.text, stack(2, _letters, LETTERS, True, is_causal=True)), _RATES
    ),
    "post-norm vision": Family(
        on(late.bars, stack(4, _patches, ANGLES, False, pools=True)), _LOW_RATES
    ),
    "MLP regression": Family(on(late.curve, late.perceptron), _SGD_RATES, _SGD, None),
    "BERT classifier": Family(
        on(late.topics_of, hub("SequenceClassification", "bert", 3, num_labels=4)), _LOW_RATES
    ),
    "MiniLM fine-tune": fine_tune("sentence-transformers/all-MiniLM-L6-v2"),
}
# These were held out at first. The rules were then changed for what they showed.
READ_ONCE = {
    "GPT-1": Family(on(late.text, hub("CausalLM", "openai-gpt", 5, **_GPT)), _LOW_RATES),
    "Llama": Family(on(late.text, hub("CausalLM", "llama", 2, num_key_value_heads=1)), _RATES),
    "LSTM language model": Family(on(late.text, late.Recurrent), _RATES, torch.optim.RMSprop, None),
    "CNN": Family(on(late.bars, late.convolutions), _SGD_RATES, _SGD, None),
    "OPT": Family(on(late.text, hub("CausalLM", "opt", 3, **_OPT)), _LOW_RATES),
    "GRU classifier": Family(on(late.topics_of, Gated), _RATES, torch.optim.Adam, None),
    "ViT": Family(on(late.bars, hub("ImageClassification", "vit", 2, **_PICTURES)), _LOW_RATES),
    "flow matching": Family(
        on(late.denoising, stack(2, lambda: nn.Linear(9, WIDTH), 8, True)), _RATES
    ),
    "ELECTRA classifier": Family(
        on(
            late.topics_of, hub("SequenceClassification", "electra", 4, num_labels=4, **_NO_DROPOUT)
        ),
        _LOW_RATES,
    ),
}
HELD_OUT = {
    "GPT-NeoX": Family(on(late.text, hub("CausalLM", "gpt_neox", 2)), _RATES),
    "DistilBERT classifier": Family(
        on(
            late.topics_of,
            hub("SequenceClassification", "distilbert", 2, num_labels=4, hidden_dim=2 * WIDTH),
        ),
        _LOW_RATES,
    ),
    "post-norm denoiser": Family(
        on(late.denoising, stack(4, lambda: nn.Linear(9, WIDTH), 8, False)), _RATES
    ),
    "CNN under Adam": Family(on(late.bars, late.convolutions), _RATES),
    "MS MARCO fine-tune": fine_tune("cross-encoder/ms-marco-MiniLM-L6-v2"),
}
FAMILIES = FITTED | READ_ONCE | HELD_OUT


def grid(family):
    warmups = family.steps // 10, family.steps * 4 // 10
    return [Script(lr, warmup, family.clip) for lr in family.rates for warmup in warmups]


def suspects(name, family, best):
    """Scripts that may lose their run, by kind. Each is the best one with a mistake in it."""
    usual = replace(best, warmup=family.steps // 10, seed=1)
    if name.endswith("fine-tune"):
        return {
            "fine-tune": [
                replace(usual, lr=10 * best.lr, warmup=0),
                replace(usual, lr=30 * best.lr),
                replace(usual, event="jump"),
            ]
        }
    return {
        "no warmup": [replace(usual, lr=times * best.lr, warmup=0) for times in (1, 3, 10)],
        "high peak": [replace(usual, lr=times * best.lr) for times in (10, 100)],
        "no clipping": [replace(usual, lr=30 * best.lr, clip=None)],
        "late jump": [replace(usual, event=each) for each in ("jump", "burst", "climb")],
        "NaN": [
            replace(usual, event="NaN loss"),
            replace(usual, event="NaN input"),
            replace(usual, event="wild batch", clip=None),
        ],
    }


def sound(family, best):
    """Scripts that plan something, or meet bad batches. A rescue must leave them alone."""
    plans = ("restarts", "noisy", "bad batches", "heavy tails", "step warmup")
    return [replace(best, event=plan, seed=2) for plan in plans]


def rate_at(script, step, steps):
    """A linear warmup and a cosine decay to a tenth, with whatever the event does to it."""
    since, period = step - steps * 55 // 100, steps // 3 if script.event == "restarts" else steps
    factor = {
        "jump": 100 if since >= 0 else 1,
        "burst": 20 * 5 ** (since >= 10) if 0 <= since < 30 else 1,
        "climb": 1.025 ** max(0, since),
        "step warmup": 0.1 if step < steps // 4 else 1,
    }
    decay = 0.55 + 0.45 * math.cos(math.pi * (step % period) / period)
    share = min(1, (step + 1) / max(1, script.warmup)) * decay * factor.get(script.event, 1)
    return min(script.lr * share, script.cap)


def spoiled(batch, event, since, draw):
    """The batch, and a factor for its loss."""
    chance = float(torch.rand((), generator=draw))
    if event == "NaN input" and since in (0, 40) and batch[0].is_floating_point():
        batch[0].view(-1)[0] = math.nan
    is_noise = (event == "noisy" and chance < 0.04) or (event == "bad batches" and 0 <= since < 10)
    if is_noise or event == "shuffled labels":
        batch = batch[0], batch[1][torch.randperm(len(batch[1]), generator=draw)]
    factors = {
        "NaN loss": math.nan if since == 0 else 1.0,
        "wild batch": 1e6 if since == 0 else 1.0,
        "heavy tails": 8.0 if chance < 0.02 else 1.0,
    }
    return batch, factors.get(event, 1.0)


def train(family, script, update=None):
    """`update` stands in for optimizer.step(). It is given the model, optimizer, loss and rate."""
    torch.manual_seed(script.seed)
    problem, draw = family.build(), torch.Generator().manual_seed(script.seed)
    model = problem.model.train()
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = family.optimizer(weights, script.lr)
    for step in range(family.steps):
        since = step - family.steps * 55 // 100
        batch, factor = spoiled(problem.batch(draw, False), script.event, since, draw)
        if script.checks_input and not batch[0].isfinite().all():
            continue
        optimizer.zero_grad()
        (loss := problem.loss(model, batch) * factor).backward()
        if script.clip:
            nn.utils.clip_grad_norm_(weights, script.clip)
        if script.checks_gradient and not gradient_norm(model).isfinite():
            continue
        optimizer.param_groups[0]["lr"] = rate_at(script, step, family.steps)
        update(model, optimizer, loss.item()) if update else optimizer.step()
    return problem


def gradient_norm(model):
    return nn.utils.get_total_norm([w.grad for w in model.parameters() if w.grad is not None])


@torch.no_grad()
def outcome(problem):
    """The gain over ignoring the input, in the loss's own unit, and a digest of the weights."""
    draw, model = torch.Generator().manual_seed(12345), problem.model.eval()
    losses = [problem.loss(model, problem.batch(draw, True)).item() for _ in range(48)]
    content = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
    gain = max(0.0, problem.blind_loss - statistics.fmean(losses))  # which turns NaN into 0
    return {"gain": gain, "digest": hashlib.sha256(content).hexdigest()[:16]}
