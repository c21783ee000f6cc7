"""The order in which a study's runs start, and the failures that the scheduler records."""

import pytest

from tabjepa.runner.scheduling import DependencyScheduler, RunFailure
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.inputs import get_required_streams
from tabjepa.study.loading import load_study
from tests.support.helpers import write_study_file

STAGES = {"first": {}, "second": {"init_from": "first"}, "third": {"init_from": "second"}}


@pytest.fixture
def runs(tmp_path):
    study = load_study(write_study_file(tmp_path, STAGES, seeds=[0, 1]))
    return {run.name: run for run in study.runs}


@pytest.fixture
def create_scheduler(tmp_path, runs):
    directory = StudyDirectory(Location.from_address(tmp_path / "out"))
    return lambda: DependencyScheduler(directory, list(runs.values()), on_run_end=lambda run: None)


def start_ready_runs(scheduler):
    return [run.name for run in iter(scheduler.start_next_run, None)]


def write_trained_run(run_directory):
    (run_directory / "final").mkdir(parents=True)
    (run_directory / "final/config.json").write_text("{}")
    (run_directory / "result.json").write_text("{}")


def test_stage_waits_only_for_its_own_parent(create_scheduler, runs, tmp_path):
    scheduler = create_scheduler()
    assert start_ready_runs(scheduler) == ["first/seed-0", "first/seed-1"]
    for parent, child in [("first/seed-1", "second/seed-1"), ("second/seed-1", "third/seed-1")]:
        write_trained_run(tmp_path / "out" / parent)
        scheduler.finish_run(runs[parent])
        assert start_ready_runs(scheduler) == [child]
    assert not scheduler.is_finished


def test_stage_of_previously_trained_parent_starts_immediately(create_scheduler, tmp_path):
    write_trained_run(tmp_path / "out/first/seed-0")
    assert start_ready_runs(create_scheduler()) == ["second/seed-0", "first/seed-1"]


def test_failure_propagates_to_descendants_only(create_scheduler, runs, tmp_path):
    scheduler = create_scheduler()
    start_ready_runs(scheduler)
    scheduler.finish_run(runs["first/seed-0"], RunFailure("ValueError: bad input", "the traceback"))
    failures = {file.parent.parent.name: file.read_text() for file in tmp_path.glob("out/*/*/failure.txt")}
    assert failures.keys() == STAGES.keys()
    assert failures["first"] == "ValueError: bad input\n\nthe traceback"
    assert "nothing to start from" in failures["second"]
    assert "nothing to start from" in failures["third"]
    assert not list(tmp_path.glob("out/*/seed-1/failure.txt"))
    assert scheduler.required_streams == get_required_streams(run for run in runs.values() if run.seed == 1)


def test_failure_is_recorded_only_without_result(create_scheduler, runs, tmp_path):
    scheduler = create_scheduler()
    start_ready_runs(scheduler)
    write_trained_run(tmp_path / "out/first/seed-0")
    scheduler.finish_run(runs["first/seed-0"], RunFailure("an earlier attempt"))
    scheduler.finish_run(runs["first/seed-1"])
    assert not (tmp_path / "out/first/seed-0/failure.txt").exists()
    assert "without writing result.json" in (tmp_path / "out/first/seed-1/failure.txt").read_text()
