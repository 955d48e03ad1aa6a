"""Turn cells into named jobs. Each corpus, placement and model is resolved when first needed."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from normlab.core.errors import InputError
from normlab.core.labels import cell_label
from normlab.core.records import CellRecord, DataRecord, TargetRecord
from normlab.core.spec import OPTIMIZER, PLACEMENT, TARGET, DataSpec, ModelSpec, RunSpec, is_own
from normlab.core.store.files import digest
from normlab.core.wiring import Wiring
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.placements.describe import wirings
from normlab.model.placements.holdings import configured
from normlab.studies.design.grid import Cell, Study
from normlab.studies.runner.job import Job
from normlab.studies.runner.pool import LocalPool, Pool
from normlab.studies.runner.resources import check_fits
from normlab.train.data.labelled import LabelledTable, read_labelled
from normlab.train.data.prepare import prepare
from normlab.train.settings import changed_settings, used_settings
from normlab.train.user_models.bundle import Bundle, most_positions, resolve_target, write_bundle
from normlab.train.user_models.importing import UserCode
from normlab.train.user_models.parts import (
    BuiltInModel,
    JobModel,
    Part,
    UnvalidatedModel,
    UserModel,
    load_part,
    resolve_part,
)
from normlab.version import LOOK_RULE, NUMERICS, WARMUP_RULE

_FINE_TUNE_CONTEXT, _FINE_TUNE_BETA2 = 128, 0.999


@dataclass(frozen=True)
class Request:
    study: Study
    command: list[str]
    out: Path
    jobs: int | None = None
    device: str = "cpu"
    scheduler: Any = None  # a Dask address, client or cluster
    objects: Mapping[str, object] = field(default_factory=dict)  # Python targets, by their labels
    trust_remote_code: bool = False
    inspects: bool = False  # look for wiring faults in a user's model

    def __post_init__(self) -> None:
        if self.jobs is not None and (type(self.jobs) is not int or self.jobs < 1):
            raise InputError(f"--jobs cannot be {self.jobs!r}. Give a whole number from 1.")
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise InputError(f"--device {self.device}: choose cpu, auto, cuda, cuda:N or mps.")


def with_fine_tune_defaults(study: Study, objects: Mapping[str, object]) -> Study:
    """Set a fine-tune's context and beta2 where the study does not. All its cells share them."""
    if True not in study.levels("model.pretrained"):
        return study
    defaults, given = dict[str, float](), study.fixed.keys() | study.vary.keys()
    if "model.context" not in given:
        bundles = (resolve_target(str(name), objects) for name in study.levels(TARGET) if name)
        most = min([_FINE_TUNE_CONTEXT, *filter(None, map(most_positions, bundles))])
        # Down to a power of two, since RoBERTa counts two positions that no token can take.
        defaults["model.context"] = 2 ** (most.bit_length() - 1)
    optimizer = study.fixed.get(OPTIMIZER)
    if "train.beta2" not in given and optimizer != "sgd" and not is_own(optimizer):
        defaults["train.beta2"] = _FINE_TUNE_BETA2
    return study.changed(defaults)


def run_id(
    cell: Cell,
    seed: int,
    data: DataRecord,
    model: BuiltInModel | UserModel,
    parts: Mapping[str, Part],
) -> str:
    """A hash of what decides a run's result, and of nothing else."""
    settings, train = changed_settings(cell.spec, "model"), changed_settings(cell.spec, "train")
    if isinstance(model, UserModel):
        settings["target"] = model.record.id
    content: dict[str, Any] = {"model": settings, "train": train, "seed": seed}
    content["numerics"] = [NUMERICS, WARMUP_RULE] if train.get("warmup") == "auto" else NUMERICS
    for key, part in parts.items():
        section, _, name = key.partition(".")
        content[section][name] = [content[section][name].rpartition(":")[2], part.fingerprint]
    if model.kind != "task":
        content["text"] = [data.sha256, data.validation_sha256, data.scored_tokens]
        content["tokenizer"] = data.tokenizer_sha256
    if cell.until == "start":  # a run that stops at a collapse is the first part of the whole one
        content["until"] = [cell.until, LOOK_RULE]
    return digest(content)[:20]


def cell_title(cell: Cell) -> str:
    return "quick look, " * (cell.until == "start") + cell_label(cell.factors)


def _validation_key(spec: RunSpec) -> str:
    """A key that cells have in common if one validation of their model serves them all."""
    parts = {} if spec.model.target else spec.own_parts()
    return digest([spec.model.model_dump(), spec.data.model_dump(), spec.train.batch, parts])


class Planner:
    """Names a command's runs. A `note` is stored with the study, and a `warn` is only shown."""

    def __init__(
        self,
        request: Request,
        scratch: Path,
        note: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        self.request, self.scratch, self.note, self.warn = request, scratch, note, warn
        self.pool: Pool = LocalPool()
        self.data_folder = scratch / "data"
        self.data: dict[DataSpec, DataRecord] = {}
        objects, trust = request.objects, request.trust_remote_code
        # Each is made once, so that all the runs of a command share one version of it.
        self._bundle = cache(lambda target: resolve_target(target, objects, trust))
        self._part = cache(lambda key, name: resolve_part(key, self._bundle(name), scratch))
        self._table, self._wirings = cache(self._read_table), cache(self._drawn)
        self._validated: dict[str, UserModel | BuiltInModel] = {}

    def check(self, cells: Sequence[Cell]) -> None:
        """The quick checks, which touch neither a corpus nor the output folder."""
        for cell in cells:
            if cell.spec.model.target:
                self._target_bundle(cell.spec)
            else:
                self._check_fits(cell, vocab=256)
            self._loaded_parts(cell.spec)

    def prepare(self, cells: Sequence[Cell]) -> None:
        """Read the data and validate the users' models that these cells are the first to need."""
        for spec in dict.fromkeys(cell.spec.data for cell in cells):
            if spec not in self.data:
                context = max(cell.spec.model.context for cell in cells if cell.spec.data == spec)
                # Like any task, a labelled table takes its batches from no corpus.
                text, context = (DataSpec(), 2) if spec.label else (spec, context)
                self.data[spec] = prepare(text, context, self.data_folder, self.note, self.warn)
        jobs: dict[str, Job] = {}
        for cell in cells:
            model = cell.spec.model
            if not model.target:
                self._check_fits(cell, self.data[cell.spec.data].vocab)
            is_users = model.target or cell.spec.own_parts() or model.placement_args
            if is_users and (key := _validation_key(cell.spec)) not in self._validated:
                jobs[key] = jobs.get(key) or self._validation_job(cell, key)
        if jobs:
            self._validate([*jobs.values()])

    def _validation_job(self, cell: Cell, key: str) -> Job:
        model: JobModel = BuiltInModel()
        factors = {}
        if cell.spec.model.target:
            factors = {k: v for k, v in cell.factors.items() if not k.startswith("train.")}
            bundle = write_bundle(self._target_bundle(cell.spec), self.scratch)
            model = UnvalidatedModel(bundle=bundle)
        label, parts = cell_label(factors) if factors else "", self._loaded_parts(cell.spec)
        return self._job(cell, 0, id=key, label=label, model=model, parts=parts, purpose="validate")

    def _validate(self, jobs: Sequence[Job]) -> None:
        """Validate models on workers, because this process never runs a user's model."""
        self.pool.fit(jobs, None, lambda _: None)
        for job, message in self.pool.run(jobs):
            if message.model is None:
                raise InputError(f"With {job.label}: {message.text}" if job.label else message.text)
            self._validated[job.id] = message.model
        for job in jobs:
            model = self._validated[job.id]
            for text in model.notes if isinstance(model, BuiltInModel) else model.record.notes:
                self.note(text)
            for issue in model.record.findings if isinstance(model, UserModel) else ():
                if issue.fault:
                    self.warn(f"Fault {issue.code}: {issue.message} {issue.remedy}")

    def model(self, cell: Cell) -> BuiltInModel | UserModel:
        """What a prepared cell trains."""
        spec = cell.spec
        is_validated = spec.model.target or spec.own_parts()
        return self._validated[_validation_key(spec)] if is_validated else BuiltInModel()

    def parts(self, cell: Cell) -> dict[str, Part]:
        """A prepared cell's parts, with any files that they read only once the model was built."""
        model, parts = self.model(cell), self._loaded_parts(cell.spec)
        if isinstance(model, UserModel):  # a task's own optimizer comes first
            return {k: v for k, v in parts.items() if k != OPTIMIZER or not model.record.optimizer}
        known = {name for part in parts.values() for name in part.files}
        later = {name: content for name, content in model.files.items() if name not in known}
        return {
            k: part.model_copy(update={"files": part.files | later}) for k, part in parts.items()
        }

    def target(self, cell: Cell) -> TargetRecord | None:
        return model.record if isinstance(model := self.model(cell), UserModel) else None

    def job(self, cell: Cell, seed: int) -> Job:
        model, parts = self.model(cell), self.parts(cell)
        name = run_id(cell, seed, self.data[cell.spec.data], model, parts)
        label = f"{cell_title(cell)}, seed {seed}"
        return self._job(cell, seed, id=name, label=label, model=model, parts=parts)

    def record(self, cell: Cell, seeds: Sequence[int]) -> CellRecord:
        model, target, data = self.model(cell), self.target(cell), self.data[cell.spec.data]
        parts = self.parts(cell)
        return CellRecord(
            factors=cell.factors,
            settings=used_settings(cell.spec, target),
            data=None if model.kind == "task" else data.id,
            runs={seed: run_id(cell, seed, data, model, parts) for seed in seeds},
            target=target,
            until=cell.until,
        )

    def wirings(self, cells: Sequence[Cell]) -> list[Wiring]:
        """The diagrams of each placement and its constants, at the greatest depth that it has."""
        deepest: dict[object, ModelSpec] = {}
        for model in (cell.spec.model for cell in cells if not cell.spec.model.target):
            key = model.placement, *model.placement_args.items()
            if model.depth > deepest.setdefault(key, model).depth:
                deepest[key] = model
        return [wiring for model in deepest.values() for wiring in self._wirings(model)]

    def _drawn(self, model: ModelSpec) -> list[Wiring]:
        name, values = model.placement, model.placement_args
        code = None if name in BUILT_IN else UserCode(self._bundle(name))
        with code or contextlib.nullcontext():
            rule = load_part(PLACEMENT, code) if code else BUILT_IN[name]
            drawn = wirings(cell_label({PLACEMENT: name}), configured(rule, values), model.depth)
        remark = f", with {cell_label(values)}" if values else ""
        return [replace(wiring, blocks=wiring.blocks + remark) for wiring in drawn]

    def _job(self, cell: Cell, seed: int, **fields: Any) -> Job:
        data = self.data[cell.spec.data]
        return Job(
            seed=seed,
            spec=cell.spec,
            bundle_folder=str(self.scratch),
            data_folder=str(self.data_folder.absolute()),
            data_id=data.id,
            vocab=data.vocab,
            scored_tokens=data.scored_tokens,
            out=str(self.request.out.absolute()),
            device=self.request.device,
            until=cell.until,
            inspects=self.request.inspects,
            **fields,
        )

    def _read_table(self, data: DataSpec) -> LabelledTable:
        notes: list[str] = []
        table = read_labelled(data, notes)
        for text in notes:
            self.note(text)
        return table

    def _target_bundle(self, spec: RunSpec) -> Bundle:
        bundle = self._bundle(spec.model.target)
        if bundle.kind != "hub" and (spec.model.pretrained or spec.data.label):
            raise InputError(
                "--pretrained and --label are for Hugging Face models. Let a factory load its own "
                "weights, and give it its labels in a normlab.Task."
            )
        if not spec.data.label:
            return bundle
        return bundle.model_copy(update={"table": self._table(spec.data)})

    def _loaded_parts(self, spec: RunSpec) -> dict[str, Part]:
        return {key: self._part(key, name) for key, name in spec.own_parts().items()}

    def _check_fits(self, cell: Cell, vocab: int) -> None:
        is_here = self.request.scheduler is None and self.request.device == "cpu"
        check_fits(cell.spec, vocab, in_this_memory=is_here)
