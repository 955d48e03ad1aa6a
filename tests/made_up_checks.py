"""Carry out the plan of `check` on made-up runs."""

from helpers import MadeUpDriver

from normlab.core.records import TargetRecord
from normlab.probe.judging.trial import Score, TrialJudge
from normlab.reporting.cells import gather
from normlab.studies.check.plan import Check
from normlab.studies.check.report import check_report
from normlab.studies.check.verdict import CheckRecord, Need
from normlab.studies.design.grid import Study
from normlab.studies.search import split_looks

PLATEAU = 380
SLOW = 365  # not under the baseline, with a healthy signal
OWN = TargetRecord(id="own", task="own", parameters=1, bytes_needed=1)


class OwnTaskDriver(MadeUpDriver):
    """Its runs have no baselines."""

    def store(self, seeded, state):
        super().store(seeded, state)
        for name, run in self.runs.items():
            status = TrialJudge(run.initial_loss, []).outcome(Score(run.loss))
            self.runs[name] = run.model_copy(update={"status": status, "baseline": None})
        cells = [cell.model_copy(update={"data": None, "target": OWN}) for cell in self.study.cells]
        self.study = self.study.model_copy(update={"cells": cells})


def carried_out(truth, lr=4e-3, seeds=None, own=False, changes=None, **rules):
    """A run's perplexity is `truth(warmup, rate, seed)`."""
    values = {"train.lr": lr, "train.warmup": 200, "seeds": seeds or 3} | (changes or {})
    limits = {"needs": 1.5, "helps": 1.05, "most_seeds": seeds or 8, "minutes": 15}
    limits["comparisons"] = 1 if seeds else 3
    driver = (OwnTaskDriver if own else MadeUpDriver)(
        Check(Study("check").changed(values), CheckRecord(**limits | rules)),
        lambda factors, seed: truth(factors["train.warmup"], factors.get("train.lr", lr), seed),
    )
    return driver.study, gather(driver.study, driver.runs)


def checked(truth, **options):
    return check_report(*carried_out(truth, **options), [])[0]


def two_arms(without, with_warmup):
    return lambda warmup, _, seed: (
        (with_warmup if warmup else without) * (1 + (seed + warmup) % 3 / 999)
    )


def assessed(record, cells):
    return Need(CheckRecord(**record.check), split_looks(cells)[0])
