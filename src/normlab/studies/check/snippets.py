"""A checked recipe as lines to paste. A verdict holds for the optimizer settings that it had."""

from normlab.core.spec import is_own
from normlab.reporting.cells import CellRuns

_TORCH_NAMES = {"adamw": "AdamW", "radam": "RAdam", "sgd": "SGD"}


def pytorch_lines(cell: CellRuns) -> str:
    train = cell.spec.train
    lines = ["# PyTorch: call scheduler.step() after each optimizer.step()"]
    if name := _TORCH_NAMES.get(_optimizer(cell)):
        lines += _optimizer_lines(name, cell)
    lines += [
        f"warmup, steps = {train.fixed_warmup}, {train.steps}  # steps: the length of your run",
        "def share_of_peak(step):",
        "    if step < warmup:",
        "        return (step + 1) / warmup",
        f"    return {_decay(cell)}",
        "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)",
    ]
    if train.has_auto_warmup:
        lines.insert(1, "import normlab")
        lines.append("scheduler = normlab.AutoWarmup(optimizer, model, decay=scheduler)")
    if train.clip:
        clip = f"torch.nn.utils.clip_grad_norm_(model.parameters(), {train.clip:.12g})"
        lines.append(f"# Before each optimizer.step(): {clip}")
    if "math." in _decay(cell):
        lines.insert(1, "import math")
    return "\n".join(lines)


def _optimizer_lines(name: str, cell: CellRuns) -> list[str]:
    train = cell.spec.train
    options = f"betas=({train.beta1:.12g}, {train.beta2:.12g}), eps={train.eps:.12g}"
    options = f"momentum={train.beta1:.12g}" if name == "SGD" else options
    options += ", decoupled_weight_decay=True" * (name == "RAdam")
    weights = ["    model.parameters(),"]
    if train.weight_decay:
        group = '{"params": [w for w in model.parameters() if w.ndim'
        weights = [f"    [{group} >= 2]}},", f'     {group} < 2], "weight_decay": 0}}],']
    return [
        f"optimizer = torch.optim.{name}(",
        *weights,
        f"    lr={train.lr:.12g}, {options}, weight_decay={train.weight_decay:.12g},",
        ")",
    ]


def _decay(cell: CellRuns) -> str:
    if is_own(name := cell.spec.train.schedule):
        return f"{name.strip('<>').rpartition(':')[2]}(step - warmup, steps - warmup)"
    floor, progress = cell.spec.train.decay_to, "(step - warmup) / (steps - warmup)"
    return {
        "constant": "1",
        "cosine": f"{floor:g} + {1 - floor:g} * math.cos(math.pi / 2 * {progress}) ** 2",
        "linear": f"1 - {1 - floor:g} * {progress}",
        "inverse-sqrt": "min(1, (max(warmup, steps / 10) / (step + 1)) ** 0.5)",
    }[cell.spec.train.schedule]


def transformers_lines(cell: CellRuns) -> str:
    train, floor = cell.spec.train, cell.spec.train.decay_to
    holds_peak = train.schedule == "inverse-sqrt" and train.fixed_warmup < train.steps / 10
    if holds_peak or train.has_auto_warmup or is_own(train.schedule):
        return (
            "# transformers has no schedule like this one.\n"
            "# Pass the lines above: Trainer(optimizers=(optimizer, scheduler)), with\n"
            f"args = TrainingArguments(max_grad_norm={train.clip:.12g})"
        )
    schedule, options = {
        "constant": ("constant_with_warmup", ""),
        "cosine": ("cosine_with_min_lr", f'"min_lr_rate": {floor:g}'),
        "linear": ("polynomial", f'"lr_end": {floor * train.lr:g}'),
        "inverse-sqrt": ("inverse_sqrt", f'"timescale": {train.warmup}'),
    }[train.schedule if floor < 1 or train.schedule == "inverse-sqrt" else "constant"]
    options = f" lr_scheduler_kwargs={{{options}}}," if options else ""
    lines = [
        "# transformers",
        "args = TrainingArguments(",
        f"    learning_rate={train.lr:.12g}, warmup_steps={train.warmup}, "
        f"max_grad_norm={train.clip:.12g},",
        f'    lr_scheduler_type="{schedule}",{options}',
    ]
    if _optimizer(cell) == "adamw":
        lines.append(
            f"    adam_beta1={train.beta1:.12g}, adam_beta2={train.beta2:.12g}, "
            f"adam_epsilon={train.eps:.12g}, weight_decay={train.weight_decay:.12g},"
        )
    else:
        lines.append("    # Pass the optimizer that was checked to Trainer(optimizers=...).")
    return "\n".join([*lines, ")"])


def _optimizer(cell: CellRuns) -> str:
    is_the_tasks = cell.record.target and cell.record.target.optimizer
    return "own" if is_the_tasks else cell.spec.train.optimizer
