"""The result, tables and figures of a `check`, and its recipe as lines to paste."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from normlab.core.labels import value_label
from normlab.core.records import Issue, StudyRecord
from normlab.core.spec import RATE, WARMUP, is_own
from normlab.core.text import count, number, percent
from normlab.reporting.cells import CellRuns
from normlab.reporting.figure import PALETTE, Figure
from normlab.reporting.finding import Answer
from normlab.reporting.frames import run_fields
from normlab.reporting.heatmaps import depth_figures, heatmap
from normlab.reporting.lines import loss_figure, schedule_figure
from normlab.reporting.results import EstimateFields, StudyResult, exponentiated, study_result
from normlab.reporting.summary import Summary, Table
from normlab.reporting.tables import INTERVAL, cell_table, estimate_columns
from normlab.studies.check.finding import Advice, advise, check_finding, rule_of_thumb
from normlab.studies.check.verdict import CheckRecord, Need, Verdict, fitting_command, suffices
from normlab.studies.search import Start, highest_safe, split_looks

_OTHER_RATES = "Other rates, with warmup"
_TORCH_NAMES = {"adamw": "AdamW", "radam": "RAdam", "sgd": "SGD"}


@dataclass(frozen=True, repr=False, kw_only=True)
class CheckResult(StudyResult):
    verdict: Verdict | None  # --quick gives none
    start: Start
    highest_safe_rate: float | None
    start_runs: list[dict[str, Any]]
    advice: Advice | None  # on the warmup that the user has now
    findings: list[dict[str, Any]]  # of `inspect`
    warmup: int | None  # the shortest fixed one that sufficed
    steps_trained: int
    gap: EstimateFields | None
    rule_of_thumb: int | None
    rate_that_trains: float | None
    holds_for: dict[str, Any]
    thresholds: dict[str, float]
    stand_in: bool
    out_of_time: bool
    paste: dict[str, str] | None


def check_report(
    study: StudyRecord, cells: Sequence[CellRuns], notes: list[str]
) -> tuple[CheckResult, list[Figure]]:
    rules = CheckRecord.model_validate(study.experiment[1])
    trials, looks = split_looks(cells)
    need, start = Need(rules, trials), looks[0].start
    on, best, safe = need.with_warmup, need.shortest, highest_safe(looks)
    quick_cells = [look.cell for look in looks if look.cell.is_look]
    listed = trials if on.record.runs else quick_cells
    over = rules.overrun
    writers = {"pytorch": pytorch_lines, "transformers": transformers_lines}
    paste = {library: lines(best) for library, lines in writers.items() if best}
    summary = Summary(
        study.title,
        check_finding(need, looks),
        _tables(need) + ([_look_table(quick_cells)] if quick_cells else []),
        notes + [each.message for each in on.findings if each.code == "not-inspected"],
        study.command,
        paste="\n\n".join(paste.values()),
        alert=_alert(on.findings),
        fitting_command=fitting_command(study.command, over, rules) if over else "",
    )
    is_complete = all(cell.is_done for cell in cells) and (rules.quick or bool(on.runs))
    result = CheckResult(
        **vars(replace(study_result(study, listed, summary), complete=is_complete)),
        verdict=None if rules.quick else need.verdict,
        start=start,
        highest_safe_rate=safe.rate if safe and rules.search else None,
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


def _alert(findings: Sequence[Issue]) -> Answer | None:
    faults = [f"{each.code}: {each.message} {each.remedy}" for each in findings if each.fault]
    return Answer(f"The model has {count(len(faults), 'fault')}.", faults) if faults else None


def _tables(need: Need) -> list[Table]:
    arms = [need.without_warmup, need.with_warmup]
    tables = [cell_table(arms)] if any(arm.stored for arm in arms) else []
    tables += [_warmup_table(need)] if need.shorter else []
    if need.other_rates:
        tables.append(replace(cell_table(_by_rate(need)), title=_OTHER_RATES, note=""))
    return tables


def _look_table(cells: Sequence[CellRuns]) -> Table:
    ladder = sorted(cells, key=lambda cell: -cell.rate)
    runs = [(cell, run) for cell in ladder for run in cell.stored.values()]
    rows = [
        [
            value_label(cell.rate),
            str(run.seed),
            run.status,
            f"{run.steps_trained:,}",
            "n/a" if run.signal is None else percent(run.signal),
            *map(number, (run.loss, run.baseline)),
        ]
        for cell, run in runs
    ]
    return Table(
        "Quick looks, without warmup",
        ["Rate", "Seed", "Status", "Steps", "Signal", "Loss", "Baseline"],
        rows,
        "Each stops once its outcome is clear. The signal is the share of what reaches the output "
        "that depends on the input. The baseline is the loss without reading the input.",
        frozenset(index for index, (_, run) in enumerate(runs) if run.status != "trained"),
    )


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
    figures = [loss_figure(arms)]
    searched = [need.with_warmup, *need.shorter] if need.shorter else _by_rate(need)
    searched.sort(key=lambda cell: cell.stored is not need.with_warmup.stored)
    if len(drawn := [cell for cell in searched if cell.scores][: len(PALETTE) - 1]) > 1:
        # The first colour stays with the arm that has no warmup.
        title = "Shorter warmups" if need.shorter else _OTHER_RATES
        figures.append(replace(loss_figure(drawn, first_colour=1), name="search", title=title))
    return [*figures, schedule_figure(arms), *depth_figures(arms)]


def _by_rate(need: Need) -> list[CellRuns]:
    """The arm with warmup and the other rates, labelled by rate alone."""
    cells = sorted([need.with_warmup, *need.other_rates], key=lambda cell: -cell.rate)
    return [cell.relabelled({RATE: cell.rate}) for cell in cells]


def _warmup_table(need: Need) -> Table:
    on, rules = need.with_warmup, need.rules
    enough = [suffices(cell, on, rules) for cell in need.shorter]
    rows = [
        [
            value_label(cell.factors[WARMUP]),
            cell.outcome,
            cell.loss_text,
            *estimate_columns(cell.gap_to(on)),
            "yes" if is_enough else "no" if cell.is_done else "not known",
        ]
        for cell, is_enough in zip(need.shorter, enough, strict=True)
    ]
    return Table(
        "Shorter warmups",
        ["Warmup", "Status", on.measure.capitalize(), "Gap", INTERVAL, "Suffices"],
        rows,
        f"The gap is to a warmup of {on.factors[WARMUP]}. One suffices if every seed trains and "
        f"its mean gap is at most {rules.helps:g}. Take more than the shortest for a margin.",
        frozenset(index for index, is_enough in enumerate(enough) if not is_enough),
    )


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
