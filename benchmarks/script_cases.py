"""Nineteen training scripts for `normlab check -- COMMAND`. This file is each of them:

python benchmarks/script_cases.py NAME [--lr RATE] [--warmup STEPS] [--seed N]

None is written for the check, whose rules are fixed on FITTED alone.
"""

import argparse
import functools
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import rescue_cases
import torch
from torch import nn

_E5 = rescue_cases.fine_tune("intfloat/e5-small-v2", num_hidden_layers=3)  # its first blocks
FAMILIES = rescue_cases.FAMILIES | {"E5 fine-tune": _E5}


def adamw(model, lr):
    return [torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr, fused=True)]


def sgd(model, lr):
    return [torch.optim.SGD(model.parameters(), lr, momentum=0.9)]


def muon(model, lr):
    """For the blocks' matrices. AdamW has the rest, at a fifth of the rate."""
    named = model.named_parameters()
    hidden = {w for name, w in named if w.ndim == 2 and ("blocks." in name or "layers." in name)}
    matrices, rest = ([w for w in model.parameters() if (w in hidden) == x] for x in (True, False))
    return [torch.optim.AdamW(rest, lr / 5, fused=True), torch.optim.Muon(matrices, lr)]


def share_of_peak(args, step):
    return min(1, (step + 1) / max(1, args.warmup)) * (
        0.55 + 0.45 * math.cos(math.pi * step / args.steps)
    )


def batches(problem, args):
    draw = torch.Generator().manual_seed(args.seed)
    return (problem.batch(draw, False) for _ in range(args.steps))


def plain(problem, make_optimizers, args):
    """It sets the rates by hand, as nanoGPT does."""
    model = problem.model
    optimizers = make_optimizers(model, args.lr)
    for step, batch in enumerate(batches(problem, args)):
        problem.loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * share_of_peak(args, step)
            optimizer.step()
            optimizer.zero_grad()


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, problem, args):
        self.make = functools.partial(batches, problem, args)

    def __iter__(self):
        return self.make()


def trainer(problem, _make_optimizers, args):
    """With the Trainer's own optimizer and its linear decay."""
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return problem.loss(model, inputs["batch"])

    with tempfile.TemporaryDirectory() as folder:
        recipe = {"learning_rate": args.lr, "warmup_steps": args.warmup, "max_steps": args.steps}
        quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
        rows = {"per_device_train_batch_size": 1, "remove_unused_columns": False}
        options = transformers.TrainingArguments(folder, seed=args.seed, **recipe, **quiet, **rows)
        data = {"train_dataset": Batches(problem, args), "data_collator": lambda r: {"batch": r[0]}}
        own = Trainer(problem.model, options, **data)
        own.remove_callback(transformers.PrinterCallback)
        own.train()


def lightning(problem, make_optimizers, args):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = problem.model

        def training_step(self, batch):
            return problem.loss(self.model, batch)

        def configure_optimizers(self):
            [optimizer] = make_optimizers(self.model, args.lr)
            share = functools.partial(share_of_peak, args)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"accelerator": "cpu", "max_steps": args.steps, "gradient_clip_val": 1.0}
    loader = torch.utils.data.DataLoader(Batches(problem, args), batch_size=None)
    lightning.Trainer(**options, **dict.fromkeys(off, False)).fit(Module(), loader)


@dataclass(frozen=True)
class Script:
    family: str
    loop: Callable
    optimizers: Callable
    lr: float  # as its author has written them
    warmup: int
    grid: tuple
    steps: int = 1200


def unfused(model, lr):
    """Lightning does not clip for a fused optimizer."""
    return [torch.optim.AdamW(model.parameters(), lr, foreach=True)]


_LOW, _HIGH = (3e-4, 1e-3, 3e-3, 1e-2), (3e-3, 1e-2, 3e-2, 0.1)
_SGD, _TUNING = (0.03, 0.1, 0.3, 1.0), (3e-5, 1e-4, 3e-4)
FITTED = {
    "post-norm": Script("post-norm language model", plain, adamw, 3e-4, 0, (1e-3, *_HIGH[:3])),
    "regression": Script("MLP regression", plain, sgd, 1e-3, 0, _SGD),
    "vision": Script("post-norm vision", lightning, unfused, 3e-2, 0, _LOW),
    "classifier": Script("BERT classifier", trainer, adamw, 5e-5, 0, _LOW),
    "muon": Script("pre-norm language model", plain, muon, 0.02, 50, (*_HIGH[1:], 0.3)),
    "minilm": Script("MiniLM fine-tune", trainer, adamw, 2e-5, 0, _TUNING, 500),
    "gpt-1": Script("GPT-1", trainer, adamw, 2e-2, 0, _LOW),
    "llama": Script("Llama", plain, muon, 3e-3, 100, _HIGH),
    "cnn": Script("CNN", lightning, sgd, 1e-2, 0, _SGD),
    "flow": Script("flow matching", plain, adamw, 1e-4, 200, (1e-3, *_HIGH[:3])),
    "vit": Script("ViT", lightning, unfused, 1e-3, 100, _LOW),
    "ms-marco": Script("MS MARCO fine-tune", plain, adamw, 1e-3, 0, _TUNING, 500),
    "opt": Script("OPT", trainer, adamw, 1e-4, 0, (1e-3, *_HIGH[:3])),
}
HELD_OUT = {
    "electra": Script("ELECTRA classifier", trainer, adamw, 1e-4, 0, _LOW),
    "neox": Script("GPT-NeoX", plain, muon, 0.2, 20, _HIGH),
    "gru": Script("GRU classifier", lightning, sgd, 1e-2, 0, _SGD),
    "denoiser": Script("post-norm denoiser", plain, adamw, 5e-2, 0, (1e-3, *_HIGH[:3])),
    "adam-cnn": Script("CNN under Adam", lightning, unfused, 1e-4, 100, (1e-3, *_HIGH[:3])),
    "e5": Script("E5 fine-tune", trainer, adamw, 2e-5, 50, _TUNING, 500),
}
SCRIPTS = FITTED | HELD_OUT


def train(name, lr, warmup, seed):
    script = SCRIPTS[name]
    args = argparse.Namespace(lr=lr, warmup=warmup, seed=seed, steps=script.steps)
    torch.manual_seed(seed)
    problem = FAMILIES[script.family].build()
    problem.model.train()
    script.loop(problem, script.optimizers, args)
    return problem


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("name", choices=SCRIPTS)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--warmup", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    script = SCRIPTS[options.name]
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warmup = script.warmup if options.warmup is None else options.warmup
    print(rescue_cases.outcome(train(options.name, options.lr or script.lr, warmup, options.seed)))


if __name__ == "__main__":
    main()
