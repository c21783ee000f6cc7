import inspect
import io
import typing
from dataclasses import replace
from unittest import mock

import pytest
from rich.console import Console
from typer.models import ArgumentInfo, OptionInfo

from tabjepa.api.studies import open_study_directory, read_run_statuses
from tabjepa.cli import app, progress, text
from tabjepa.errors import InputError, RunError
from tabjepa.runner.watcher import RunEvent
from tests.support.helpers import run_cli

COMMANDS = [*app.registered_commands, *text.app.registered_commands]


@pytest.fixture
def run_events(finished_study):
    """A run's first event, a change of its status, and a change of only its snapshots."""
    run = open_study_directory(finished_study).read_manifest().runs[0]
    done = read_run_statuses(finished_study)[0]
    running = replace(done, state="running", step=10, stop_reason=None)
    return [RunEvent(run, running, None), RunEvent(run, done, running), RunEvent(run, done, done, (10,))]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.callback.__name__)
def test_command_and_flags_are_named_explicitly_and_documented(command):
    assert command.name
    annotations = typing.get_type_hints(command.callback, include_extras=True)
    for name in inspect.signature(command.callback).parameters:
        (declaration,) = annotations[name].__metadata__
        assert declaration.help, name
        if isinstance(declaration, ArgumentInfo):
            assert declaration.metavar, name
        else:
            # In an annotation, Typer stores the first positional argument of Option, which is the flag, as `default`.
            assert isinstance(declaration, OptionInfo)
            assert str(declaration.default).startswith("--"), name


@pytest.mark.parametrize(
    ("error", "exit_code"),
    [(InputError("the cause"), 2), (RunError("the cause"), 1), (OSError("the cause"), 1)],
)
def test_expected_error_is_one_line_with_its_exit_code(tmp_path, error, exit_code):
    with mock.patch("tabjepa.api.studies.submit_study", side_effect=error):
        result = run_cli("run", "smoke", "--local", "--out", tmp_path)
    assert (result.exit_code, result.stderr) == (exit_code, "error: the cause\n")


def test_interrupt_exits_with_130(tmp_path):
    with mock.patch("tabjepa.api.studies.submit_study", side_effect=KeyboardInterrupt):
        result = run_cli("run", "smoke", "--local", "--out", tmp_path)
    assert result.exit_code == 130
    assert "Run it again to resume" in result.stderr


def test_progress_log_prints_only_status_changes(run_events, capsys):
    listener = progress.create_progress_listener()
    for event in run_events:
        listener.on_run_event(event)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("ds/seed-0: done, step 30/30, best value_mse ")


def test_progress_table_shows_latest_status_on_a_terminal(run_events, finished_study, monkeypatch):
    terminal = io.StringIO()
    console = Console(file=terminal, force_terminal=True, force_interactive=True, width=200, _environ={})
    monkeypatch.setattr(progress, "create_console", lambda: console)
    directory = open_study_directory(finished_study)
    listener = progress.create_progress_listener()

    listener.on_phase_start(directory)
    for event in run_events:
        listener.on_run_event(event)
    listener.on_phase_end(directory, None)

    assert "ds/seed-0" in terminal.getvalue()
    assert "done" in terminal.getvalue()
