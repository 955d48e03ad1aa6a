"""The result, tables and figures of a `check`, and its recipe as lines to paste."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from normlab.core.labels import value_label
from normlab.core.readings import Start
from normlab.core.records import StudyRecord
from normlab.core.spec import RATE, is_own
from normlab.core.text import count, number, percent
from normlab.reporting.cells import CellRuns, by_rate
from normlab.reporting.figure import PALETTE, Figure
from normlab.reporting.finding import Answer
from normlab.reporting.frames import run_fields
from normlab.reporting.heatmaps import depth_figures, heatmap
from normlab.reporting.lines import loss_figure, schedule_figure
from normlab.reporting.results import EstimateFields, StudyResult, exponentiated, study_result
from normlab.reporting.summary import Summary, Table
from normlab.reporting.tables import cell_table, table_of
from normlab.studies.check.finding import WarmupAdvice, advise, check_finding, rule_of_thumb
from normlab.studies.check.verdict import CheckRecord, Need, Verdict, fitting_command
from normlab.studies.search import safe_rate, split_looks

_TORCH_NAMES = {"adamw": "AdamW", "radam": "RAdam", "sgd": "SGD"}


@dataclass(frozen=True, repr=False, kw_only=True)
class CheckResult(StudyResult):
    verdict: Verdict | None  # --quick gives none
    start: Start  # the quick look's answer
    highest_safe_rate: float | None  # without warmup, and with its margin under the edge
    start_runs: list[dict[str, Any]]  # the looks
    advice: WarmupAdvice | None  # on the warmup that the user has now
    findings: list[dict[str, Any]]  # of `inspect`
    warmup: int | None  # the shortest fixed one that sufficed
    steps_trained: int
    gap: EstimateFields | None  # the perplexity without warmup over that with it
    rule_of_thumb: int | None  # 2 / (1 - beta2) steps
    rate_that_trains: float | None  # if the given one does not
    holds_for: dict[str, Any]
    thresholds: dict[str, float]
    stand_in: bool
    out_of_time: bool
    paste: dict[str, str] | None  # the warmup as lines for `pytorch` and `transformers`


def check_report(
    study: StudyRecord, cells: Sequence[CellRuns], notes: list[str]
) -> tuple[CheckResult, list[Figure]]:
    rules = CheckRecord.model_validate(study.experiment[1])
    trials, looks = split_looks(cells)
    need, start = Need(rules, trials), looks[0].answer
    on, best, safe = need.with_warmup, need.shortest, safe_rate(looks)
    quick_cells = [look.cell for look in looks if look.cell.is_look]
    listed = trials if on.record.runs else quick_cells
    ordered = [need.without_warmup, on, *need.shorter, *need.other_rates]
    tried, over = [cell for cell in ordered if cell.stored], rules.overrun
    faults = [f"{each.code}: {each.message} {each.remedy}" for each in on.findings if each.fault]
    writers = {"pytorch": pytorch_lines, "transformers": transformers_lines}
    paste = {library: lines(best) for library, lines in writers.items() if best}
    summary = Summary(
        study.title,
        check_finding(need, looks),
        [table for table in (cell_table(tried), _look_table(quick_cells)) if table.rows],
        notes + [each.message for each in on.findings if each.code == "not-inspected"],
        study.command,
        paste="\n\n".join(paste.values()),
        alert=Answer(f"The model has {count(len(faults), 'fault')}.", faults) if faults else None,
        fitting_command=fitting_command(study.command, over, rules) if over else "",
    )
    is_complete = all(cell.is_done for cell in cells) and (rules.quick or bool(on.runs))
    result = CheckResult(
        **vars(replace(study_result(study, listed, summary), complete=is_complete)),
        verdict=None if rules.quick else need.verdict,
        start=start,
        highest_safe_rate=safe if rules.search else None,
        start_runs=[run_fields(cell, run) for cell in quick_cells for run in cell.stored.values()],
        advice=advise(rules.present_warmup, start, need)[0] if rules.present_warmup else None,
        findings=[asdict(issue) for issue in on.findings],
        warmup=best.spec.train.fixed_warmup or None if best else None,
        steps_trained=sum(run.steps_trained for cell in listed for run in cell.runs),
        gap=exponentiated(need.gap),
        rule_of_thumb=rule_of_thumb(on),
        rate_that_trains=need.better_rate.rate if need.better_rate else None,
        holds_for={
            "lr": on.rate,
            "steps": on.spec.train.steps,
            "batch": on.spec.train.batch if on.data else None,
            "context": on.spec.model.context if on.data else None,
            "seeds": [run.seed for run in on.runs or looks[0].runs],
            "clip": on.spec.train.clip,
            "schedule": on.spec.train.schedule,
        },
        thresholds={"needs": rules.needs, "helps": rules.helps},
        stand_in=on.spec.model.stand_in,
        out_of_time=rules.out_of_time,
        paste=paste or None,
    )
    return result, _figures(need) or _look_figures(quick_cells)


def _look_table(cells: Sequence[CellRuns]) -> Table:
    rows = [
        {
            "Rate": value_label(cell.rate),
            "Seed": str(run.seed),
            "Status": run.status + " near the edge" * run.is_marginal,
            "Steps": f"{run.steps_trained:,}",
            "Signal": "n/a" if run.signal is None else percent(run.signal),
            "Loss": number(run.loss),
            "Baseline": number(run.baseline),
        }
        for cell in reversed(by_rate(cells))
        for run in cell.stored.values()
    ]
    note = (
        "Each stops once its outcome is clear. The signal is the share of what reaches the output "
        "that depends on the input. The baseline is the loss without reading the input."
    )
    failed = (row["Status"] != "trained" for row in rows)
    return table_of("Quick looks, without warmup", rows, note, failed)


def _look_figures(cells: Sequence[CellRuns]) -> list[Figure]:
    drawn = [cell.relabelled({RATE: cell.rate}) for cell in cells if cell.runs]
    if not drawn:
        return []
    # Seeds stop at different steps, so a mean over them would jump.
    shown = min(drawn[0].runs, key=lambda run: run.status == "trained")
    signal = heatmap("signal", {f"{drawn[0].label}, seed {shown.seed}": shown.snapshots})
    drawn = sorted(drawn[: len(PALETTE)], key=lambda cell: -cell.rate)
    return [loss_figure(drawn, compared=RATE), *filter(None, [signal])]


def _figures(need: Need) -> list[Figure]:
    arms = [cell for cell in (need.without_warmup, need.with_warmup) if cell.scores]
    if not arms:
        return []
    figures, searched, title = [loss_figure(arms)], [*arms, *need.shorter], "Shorter warmups"
    if need.other_rates:
        searched = [c.relabelled({RATE: c.rate}) for c in (need.with_warmup, *need.other_rates)]
        title = "Other rates, with warmup"
    if any(cell.scores for cell in need.shorter + need.other_rates):
        drawn = [cell for cell in searched if cell.scores][: len(PALETTE)]
        figures.append(replace(loss_figure(drawn), name="search", title=title))
    return [*figures, schedule_figure(arms), *depth_figures(arms)]


def pytorch_lines(cell: CellRuns) -> str:
    """The checked recipe as code. It names every optimizer setting that the verdict rests on."""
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
