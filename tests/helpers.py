"""Small texts, studies and made-up runs that many tests share."""

import functools
import math
import random
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from normlab.core.labels import factor_label
from normlab.core.readings import Snapshot
from normlab.core.records import (
    Baselines,
    CellRecord,
    CurvePoint,
    DataRecord,
    RunRecord,
    StudyRecord,
)
from normlab.core.spec import DataSpec
from normlab.core.store.files import digest
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.placements.describe import wirings
from normlab.probe.judging.trial import Score, TrialJudge
from normlab.reporting.cells import gather
from normlab.studies.design.grid import Study
from normlab.studies.why.plan import Why
from normlab.train.data.corpus import StoredCorpus
from normlab.train.data.prepare import prepare
from normlab.train.data.reading import read_text
from normlab.train.data.tokenizing import new_spool
from normlab.train.settings import resolve

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "normlab"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows lacks what it uses")


def _prose(sentences):
    draw = random.Random(0).choice
    who = ["The miller", "A café owner", "Our neighbour", "The señora", "Every sailor", "Zoë"]
    did = ["painted", "forgot", "measured", "carried", "sold", "repaired", "admired", "dropped"]
    what = ["the ladder", "a naïve map", "seven lamps", "the old clock", "“that” boat", "a coat"]
    when = ["at dawn", "in winter", "for €5", "before lunch", "twice", "by the river", "again"]
    return "".join(
        f"{draw(who)} {draw(did)} {draw(what)} {draw(when)}.\n" for _ in range(sentences)
    )


# The same on every Python, unlike python-docs. It fits Windows-1252.
TEXT = _prose(400)

TINY_STUDY = """
seeds = 1
[data]
source = "text.txt"
tokenizer = "bytes"
[model]
depth = 2
width = 16
context = 8
[train]
steps = 12
batch = 4
[vary]
train.warmup = [0, 4]
"""


def assert_keeps(now, then, but=(), rel=1e-9):
    """Every released field is still there with its value. Later releases may add others."""
    if isinstance(then, dict):
        assert now.keys() >= then.keys()
        for key in then.keys() - but:
            assert_keeps(now[key], then[key], but, rel)
    elif isinstance(then, list):
        for new, old in zip(now, then, strict=True):
            assert_keeps(new, old, but, rel)
    else:
        assert type(now) is type(then)
        assert now == (pytest.approx(then, rel=rel) if isinstance(then, float) else then)


def write_tiny_study(folder=Path()):
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    (folder / "tiny.toml").write_text(TINY_STUDY)
    return folder / "tiny.toml"


def read(path, **keys):
    notes = []
    with new_spool() as spool:
        read_text(str(path), DataSpec(**keys), spool, notes)
        return spool.read(0, spool.size).decode(), " ".join(notes)


def saved(content, name="text.txt"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def load_corpus(source, folder=Path("cache"), context=8, **keys):
    """The corpus, and everything that was noted on the way to it."""
    notes = []
    record = prepare(
        DataSpec(source=str(source), **keys), context, folder, notes.append, notes.append
    )
    return StoredCorpus(folder, record.id).open(), " ".join(notes)


def built_in_trial(values, corpus, seed=0, device="cpu"):
    from normlab.train.text_problems import built_in_problem
    from normlab.train.trial import Trial

    spec = resolve(values)
    problem = built_in_problem(spec, BUILT_IN[spec.model.placement], corpus, seed, device)
    return Trial(problem, spec.train, seed, device)


# A bigram model that is quick to train. Each test's variations go through model.args.
OWN_MODEL = """\
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, vocab, width=8, fails_at=0):
        super().__init__()
        self.embedding, self.output = nn.Embedding(vocab, width), nn.Linear(width, vocab)
        self.fails_at, self.calls = fails_at, 0

    def forward(self, tokens):
        self.calls += self.training and torch.is_grad_enabled()
        if self.calls == self.fails_at > 0:
            raise ZeroDivisionError("on purpose")
        return self.output(nn.functional.dropout(self.embedding(tokens), 0.1, self.training))
"""

BASELINES = Baselines(uniform=1024, unigram=380, bigram=75)
DATA = DataRecord(
    id="data",
    sha256="text",
    validation_sha256=None,
    tokenizer_sha256="tokenizer",
    vocab=1024,
    train_tokens=9000,
    validation_tokens=1000,
    scored_tokens=1000,
    bytes_per_token=3,
    repeated_share=0,
    baselines=BASELINES,
)


def made_up_run(run_id, seed, perplexity):
    loss, start = math.log(perplexity), math.log(1030)
    score = Score(loss, math.log(BASELINES.unigram), uniform=math.log(BASELINES.uniform))
    snapshots = [
        Snapshot(
            step=step,
            gradient=[2 * left, 1],
            stream=[1, 2],
            likeness=[0.1, 0.9],
            signal=[0.5, left / (2 + seed)],
            head=left / (2 + seed),
        )
        for step, left in ((0, 1), (400, 1e-3), (800, 1e-12 if perplexity > 370 else 0.9))
    ]
    return RunRecord(
        id=run_id,
        seed=seed,
        status=TrialJudge(start, snapshots).outcome(score),
        loss=loss,
        initial_loss=start,
        baseline=score.baseline,
        signal=snapshots[-1].head,
        grad_ratio=0.5,
        steps_trained=800,
        curve=[CurvePoint(step=s, rate=0.01, loss=loss + 1 / s) for s in (1, 400, 800)],
        snapshots=snapshots,
        prompt="Once",
        sample=" upon",
    )


def stored(seeded, perplexity_of, runs, **state):
    """The record of a plan. Runs that `runs` lacks are made up and added to it."""
    cells = []
    for cell, seeds in seeded:
        ids = {seed: digest([cell.factors, cell.until, seed])[:20] for seed in seeds}
        cells.append(
            CellRecord(
                factors=cell.factors,
                settings=cell.spec.flat(),
                data="data",
                runs=ids,
                until=cell.until,
            )
        )
        for seed, run_id in ids.items():
            if run_id not in runs and (perplexity := perplexity_of(cell.factors, seed)):
                runs[run_id] = made_up_run(run_id, seed, perplexity)
    placements = {cell.spec.model.placement for cell, _ in seeded}
    return StudyRecord(
        name="made-up",
        title="Made up",
        command=["normlab", "run"],
        toml="",
        seeds=sorted({seed for _, seeds in seeded for seed in seeds}),
        vary={},
        cells=cells,
        data={"data": DATA},
        wirings=[wiring for name in sorted(placements) for wiring in _wirings(name)],
        notes=[],
        **{name: record.model_dump(mode="json") for name, record in state.items()},
    )


@functools.cache
def _wirings(name):
    return wirings(factor_label("model.placement", name), BUILT_IN[name], 12)


def made_up_study(vary, perplexity_of, seeds=3):
    """A study whose perplexities come from `perplexity_of(*levels, seed)`; None is missing."""
    seeded = [(cell, range(seeds)) for cell in Study("made-up").changed(vary).cells()]
    runs = {}
    return stored(seeded, lambda factors, seed: perplexity_of(*factors.values(), seed), runs), runs


class MadeUpDriver:
    """Carries out a real plan, with `perplexity_of(factors, seed)` in place of training."""

    is_repeat = False

    def __init__(self, experiment, perplexity_of):
        self.name, self.perplexity_of, self.runs = experiment.name, perplexity_of, {}
        experiment.plan(self)

    def store(self, seeded, state):
        self.study = stored(seeded, self.perplexity_of, self.runs, **{self.name: state})

    def train(self, seeded, state, preview=""):
        self.store(seeded, state)
        return gather(self.study, self.runs)

    def note(self, text):
        pass

    def target(self, cell):
        return None


def simulated_why(truth, noise, draw):
    """The default `why` on post-norm, with `truth(factors)` as each cell's perplexity."""
    study = Study("made-up").changed({"model.placement": "post", "train.warmup": 100})
    luck = defaultdict(lambda: draw.gauss(0, 0.1))  # shared by all runs of a seed

    def perplexity_of(factors, seed):
        return truth(factors) * math.exp(luck[seed] + draw.gauss(0, noise))

    driver = MadeUpDriver(Why(study, "train.warmup", fresh_seeds=5), perplexity_of)
    return driver.study, driver.runs


def made_up_cells(vary, perplexity_of, seeds=3):
    return gather(*made_up_study(vary, perplexity_of, seeds))


TWO_BY_TWO = {"model.placement": ["pre", "post"], "train.warmup": [0, 100]}


def the_usual_result(placement, warmup, seed):
    table = {("pre", 0): 68, ("pre", 100): 58, ("post", 0): 385, ("post", 100): 53}
    return table[placement, warmup] + seed * (1 if warmup else -0.7)
