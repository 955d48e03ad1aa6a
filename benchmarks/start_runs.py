"""The runs behind start_accuracy.py: looks, whole runs in a plain loop, and a rival's one step."""

import copy
import functools
import json
import math
import re
import tempfile
from pathlib import Path

import torch
from raw_store import Stored
from start_cases import FAMILIES, task
from torch import nn
from watch_runs import Case, gain, updates

import normlab
from normlab.core.spec import DataSpec
from normlab.core.text import rounded
from normlab.probe.blocks import find_blocks
from normlab.probe.judging.look import Glance, is_marginal, look_outcome
from normlab.train.data.corpus import StoredCorpus
from normlab.train.data.prepare import prepare
from normlab.train.device import seed_streams
from normlab.train.settings import resolve
from normlab.train.text_problems import NextToken
from normlab.train.trial import Trial
from normlab.train.user_models.task_problem import TaskProblem

RECIPE = {"train.weight_decay": 0.01}  # as the plain loop has it


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids).logits


class NotedTrial(Trial):
    def judge(self, history):
        self.glances = history.glances
        return super().judge(history)


@functools.cache
def corpus():
    with tempfile.TemporaryDirectory() as folder:
        record = prepare(DataSpec(), 32, Path(folder), print, print)
        return StoredCorpus(Path(folder), record.id).open()


class FamilyRuns(Stored):
    def __init__(self, name, folder):
        super().__init__(folder / (re.sub(r"\W+", "-", name).lower() + ".json"))
        self.name, self.family = name, FAMILIES[name]

    def look(self, lr, seed):
        """Its status by today's rule, whether it is marginal, and its steps."""
        key = f"look {lr:g} {seed}"
        stored = self.once(key, lambda: self._look(lr, seed))
        glances = [Glance(*each) for each in stored["glances"]]
        for seen in (glances[: n + 1] for n in range(len(glances))):
            if status := look_outcome(seen, self.family.steps):
                return status, status == "trained" and is_marginal(seen), seen[-1].step
        if stored["not finite at"]:
            return "diverged", False, stored["not finite at"]
        self.keep(key, self._look(lr, seed))  # an earlier rule stopped it sooner
        return self.look(lr, seed)

    def _look(self, lr, seed):
        spec = resolve(RECIPE | {"train.steps": self.family.steps, "train.lr": lr})
        seed_streams(seed, "model")
        if self.family.config:
            model = Logits(self.family.build().model)
            problem = NextToken(model, find_blocks(model), spec, corpus(), seed, "cpu")
        else:
            own, in_nats = task(self.name), not self.name.startswith("Forecast")
            problem = TaskProblem(own, own.model(), spec.train, seed, "cpu", in_nats)
        trial = NotedTrial(problem, spec.train, seed, until="start")
        with tempfile.TemporaryDirectory() as folder:
            run = trial.run("", Path(folder, "state"), lambda *_: None, print, lambda: False)
        glances = [
            [rounded(x, 3) if type(x) is float else x for x in each] for each in trial.glances
        ]
        return {"glances": glances, "not finite at": run.steps_trained * (run.loss is None)}

    def lead(self, lr, seed):
        """Of a whole run over the best blind guess: in nats, or as a share of a loss under 1."""

        def work():
            torch.manual_seed(seed)
            problem = self.family.build()
            for loss in updates(problem, Case(self.name, "", lr, 0, 0.0, self.family.steps, seed)):
                if not math.isfinite(loss):
                    break
            lead = gain(problem) / min(1, problem.blind_loss)
            return rounded(lead, 4) if math.isfinite(lead) else None

        return self.once(f"whole {lr:g} {seed}", work) or 0.0

    def is_over_critical_rate(self, lr):
        """Kalra and Barkeshli (arXiv 2406.09405): a rate whose first step raises the loss."""

        def work():
            torch.manual_seed(100)
            problem = self.family.build()
            batch = problem.batch(torch.Generator().manual_seed(0), False)
            return any(raises_loss(problem, batch, lr / 2**halvings) for halvings in range(8))

        return self.once(f"critical {lr:g}", work)

    def highest_safe_rate(self):
        """From the whole command, which starts at the family's second rate."""

        def work():
            with tempfile.TemporaryDirectory() as folder:
                changes = RECIPE | {"train.steps": self.family.steps}
                if self.family.config:
                    target = Path(folder, "config.json")
                    target.write_text(json.dumps(self.family.config))
                else:
                    target = f"{Path(__file__).with_name('start_cases.py')}:task"
                    changes["model.args.family"] = self.name
                how = {"out": Path(folder, "out"), "jobs": 1, "progress": False, "set": changes}
                result = normlab.check(target, self.family.rates[1], quick=True, **how)
            return {"rate": result.highest_safe_rate, "start": result.start}

        return self.once("search", work)["rate"]


def raises_loss(problem, batch, rate):
    model = copy.deepcopy(problem.model).eval()
    before = problem.loss(model, batch)
    before.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95)).step()
    return not problem.loss(model, batch) <= before
