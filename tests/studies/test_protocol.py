"""A new kind of study needs only its plan and its report, and results are typed."""

import dataclasses
import typing
from pathlib import Path

import pytest
from helpers import write_tiny_study

import normlab
from normlab import report  # now, so that its kinds register before the registry is patched
from normlab.core.records import Record
from normlab.reporting.finding import Answer
from normlab.reporting.results import StudyResult, study_result
from normlab.reporting.summary import Summary
from normlab.studies.design.files import load_study
from normlab.studies.driver import Experiment, dry_run, run_experiment
from normlab.studies.runner.planner import Request
from normlab.studies.runner.progress import Observer


def test_a_fourth_kind_is_estimated_trained_stored_and_redrawn(monkeypatch):
    monkeypatch.setattr("normlab.studies.driver._KINDS", {})
    study = load_study(write_tiny_study())

    class Rungs(Record):
        depths: list[int]

    class Ladder(Experiment):
        name = "ladder"

        def first_cells(self):
            return [study.cell({"model.depth": 1})]

        def plan(self, driver):
            for depths in ([1], [1, 3]):
                seeded = [(study.cell({"model.depth": depth}), [0]) for depth in depths]
                driver.train(seeded, Rungs(depths=depths))

        @staticmethod
        def report(study, cells, notes):
            finding = Answer(f"Climbed to {study.experiment[1]['depths'][-1]}.")
            return study_result(study, cells, Summary("Ladder", finding, [], notes)), []

    request = Request(study, ["ladder"], Path("out"), jobs=1)
    assert dry_run(Ladder(), request, Observer()).runs_to_train == 2
    result = run_experiment(Ladder(), request, Observer())
    assert result.finding == "Climbed to 3." and len(result.runs) == 2
    assert report("out").to_dict() == result.to_dict()

    monkeypatch.setattr("normlab.studies.driver._KINDS", {})
    with pytest.raises(normlab.InputError, match="no study of the kind 'ladder'"):
        report("out")


@pytest.mark.parametrize(
    ("function", "field"), [("run", "interactions"), ("check", "verdict"), ("why", "candidates")]
)
def test_an_editor_can_find_a_results_fields(function, field):
    returned = typing.get_args(typing.get_type_hints(getattr(normlab, function))["return"])[0]
    assert issubclass(returned, StudyResult)
    assert field in {each.name for each in dataclasses.fields(returned)}
