"""Run a study, explain a recipe step, or check a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from normlab.api.requests import Options, PathLike, check_positive, flags, short_name
from normlab.core.errors import InputError
from normlab.core.labels import value_label
from normlab.core.spec import TARGET, WARMUP
from normlab.studies import driver
from normlab.studies.check.plan import SEED_COUNTS, TRIAL_WARMUP, Check, trial_study
from normlab.studies.check.report import CheckResult
from normlab.studies.check.verdict import CheckRecord
from normlab.studies.design.grid import Study
from normlab.studies.driver import Experiment, ResultT
from normlab.studies.grid.plan import Grid, GridResult
from normlab.studies.runner.planner import Request
from normlab.studies.runner.progress import Observer
from normlab.studies.why.plan import FEWEST_FRESH_SEEDS, Why
from normlab.studies.why.report import WhyResult
from normlab.train.settings import flatten


def run(
    study: PathLike | Mapping[str, Any] = "warmup",
    *,
    data: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    seeds: int | Sequence[int] | None = None,
    out: PathLike | None = None,
    jobs: int | None = None,
    device: str = "cpu",
    scheduler: Any = None,
    trust_remote_code: bool = False,
    dry_run: bool = False,
    progress: bool = True,
) -> GridResult | Any:
    """Train every cell of a study with every seed, and write its report.

    Only the runs that `out` lacks are trained. A run that crashes is listed as `failed`.

    Args:
        study: A bundled name, a TOML file, or a mapping shaped like such a file.
        data: A built-in corpus, a file or a folder, in place of the study's.
        set: Changes such as `{"train.lr": 1e-3}`. One value fixes a key; a list varies it.
        seeds: How many seeds, or which.
        out: The output folder; by default `normlab-runs/<study name>`.
        jobs: Worker processes; by default one a core, as far as memory allows.
        device: `cpu`, `auto`, `cuda`, `cuda:N` or `mps`.
        scheduler: A Dask scheduler's address, or a client or cluster, to train on.
        trust_remote_code: Let a Hugging Face `model.target` run its own code.
        dry_run: List the cells and estimate the time, and write nothing.
        progress: Report progress on standard error.

    Raises:
        InputError: Before any training, for a setting or file that cannot be used.
        StorageError: If the disk refuses a write.
    """
    options = Options(data, set, seeds, out, jobs, device, scheduler, trust_remote_code)
    request = options.for_study("run", study)
    return _carry_out(Grid(request.study), request, dry_run, progress)


def why(
    study: PathLike | Mapping[str, Any] = "warmup",
    *,
    step: str = "train.warmup",
    data: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    out: PathLike | None = None,
    jobs: int | None = None,
    device: str = "cpu",
    scheduler: Any = None,
    trust_remote_code: bool = False,
    dry_run: bool = False,
    progress: bool = True,
) -> WhyResult | Any:
    """Find the other choices that make a step of a recipe unnecessary.

    `step` is a key with an off value. `seeds` is the number of fresh seeds that confirm the best
    changes: by default the study's, and at least 5. The other arguments are those of `run`.
    """
    options = Options(data, set, seeds, out, jobs, device, scheduler, trust_remote_code)
    request = options.for_study("why", study)
    if step != "train.warmup":
        request.command.extend(["--step", step])
    fresh = len(request.study.seeds)
    if seeds is None and "seeds" not in (set or {}):
        fresh = max(fresh, FEWEST_FRESH_SEEDS)
    return _carry_out(Why(request.study, step, fresh), request, dry_run, progress)


def check(
    target: Any,
    lr: float,
    *,
    minutes: float = 15,
    needs: float = 1.5,
    helps: float = 1.05,
    search: bool = True,
    stand_in: bool = False,
    quick: bool = False,
    pretrained: bool = False,
    label: str | None = None,
    data: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    seeds: int | Sequence[int] | None = None,
    out: PathLike | None = None,
    jobs: int | None = None,
    device: str = "cpu",
    scheduler: Any = None,
    trust_remote_code: bool = False,
    dry_run: bool = False,
    progress: bool = True,
) -> CheckResult | Any:
    """Find whether a model needs warmup at a learning rate, and how much.

    The arguments that are not listed here are those of `run`.

    A language model maps ids (batch, context) to logits, which may be `.logits` or first in a
    tuple. A factory's `vocab`, `vocab_size` and `context` are filled in. A model is refused if it
    sees later tokens, mixes its batch, has too few tokens, is the same object at each call, or does
    not fit in memory. A config may have 10 MB and 2,048 layers or experts.

    A fine-tune's texts are cut at 128 tokens, and its beta2 is 0.999. A run's name covers your
    code, the files and environment variables that it reads as it is first built, and its weights'
    shapes. After changing anything else, such as a library, use a new `out`.

    Args:
        target: A function that builds the model, a `Task`, "file.py:name" or "module:name" of
            either, or a Hugging Face name, folder or config.json.
        lr: The peak learning rate.
        minutes: The budget. If it ends before the evidence is in, the verdict is inconclusive.
        needs: Warmup is needed if perplexity is over this many times worse without it.
        helps: Warmup helps if perplexity is over this many times worse without it.
        search: Look for the highest rate that starts without warmup, and for the shortest warmup
            that suffices or a rate that trains.
        stand_in: Train a narrower copy of a Hugging Face model in its place.
        quick: Train only until it is clear whether the model starts without warmup.
        pretrained: Start from a Hugging Face model's weights, as a fine-tune does.
        label: The column of `data` to predict from its text.
        seeds: By default 3, and up to 8 while the verdict is open; with `quick`, 2.
    """
    limits = {"minutes": minutes, "needs": needs, "helps": helps}
    check_positive(**limits)
    if not 1 < helps < needs:
        raise InputError(
            f"--helps {helps} and --needs {needs} are ratios, and must rise from above 1, such as "
            "1.05 and 1.5."
        )
    options = Options(data, set, seeds, out, jobs, device, scheduler, trust_remote_code)
    changed = dict(flatten(set or {}))
    if taken := changed.keys() & {TARGET, "train.lr"}:
        raise InputError(
            f"`check` takes {min(taken)} as an argument of its own. Leave out its --set."
        )
    name = options.label(target)
    if not name:
        raise InputError("Name a model: file.py:name, module:name or a Hugging Face config.")
    recipe = {TARGET: name, "train.lr": lr, WARMUP: TRIAL_WARMUP, "model.stand_in": stand_in}
    recipe |= {"model.pretrained": pretrained} if pretrained else {}
    recipe |= {} if label is None else {"data.label": label}
    study = Study(f"check-{short_name(name)}").changed(recipe)
    rate = value_label(study.fixed.get("train.lr", ""))
    command = ["normlab", "check", name, "--lr", rate]
    defaults = check.__kwdefaults__ or {}
    command += flags(**{flag: value for flag, value in limits.items() if value != defaults[flag]})
    command += flags(no_search=not search, stand_in=stand_in, quick=quick, pretrained=pretrained)
    command += [] if label is None else [f"--label={label}"]
    title = f"Does {name} need warmup at a rate of {rate}?"
    request = options.request(replace(study, title=title), command)
    is_fixed = seeds is not None or "seeds" in changed
    study, present_warmup = trial_study(request.study, has_own_warmup=WARMUP in changed)
    rules = CheckRecord(
        **limits,
        most_seeds=len(study.seeds) if is_fixed else SEED_COUNTS[-1],
        comparisons=1 if is_fixed else len(SEED_COUNTS),
        search=search,
        quick=quick,
        present_warmup=present_warmup,
    )
    request = replace(request, study=study, inspects=True)
    return _carry_out(Check(study, rules, request.command), request, dry_run, progress)


def _carry_out(
    experiment: Experiment[ResultT], request: Request, dry_run: bool, progress: bool
) -> ResultT | Any:
    """Train, or only estimate. `Any` is a dry run's result, so that fields need no narrowing."""
    with Observer(progress) as observer:
        return (driver.dry_run if dry_run else driver.run_experiment)(experiment, request, observer)
