"""Tiny recipes and studies, and helpers that train or run them in the test's process."""

import contextlib
import functools
import io
import signal
import sys
from concurrent.futures import Future
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import yaml

from tabjepa.cli import main
from tabjepa.components.spec import resolve_components
from tabjepa.model.interface import initialize_network
from tabjepa.prior.sampling import BatchKey, make_batch, make_packed_batch
from tabjepa.randomness import Stream
from tabjepa.storage import Location
from tabjepa.study.loading import load_study
from tabjepa.study.trees import merge_trees
from tabjepa.training.batches import mask_batch
from tabjepa.training.data_loader import prepare_step
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.recipe import Recipe
from tabjepa.training.run_directory import RunDirectory, TrainingResult
from tabjepa.training.trainer import TrainerCallback, run_training
from tests.support.processes import REPOSITORY_ROOT

SMOKE_STUDY = REPOSITORY_ROOT / "jobs/smoke.yaml"
EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "examples"
SINGLE_PROCESS = DistributedContext(torch.device("cpu"))
KERNEL_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # on a CPU, Triton interprets its kernels
TINY_SETTINGS = {
    "prior": {"batch_size": 3, "rows": [16, 24], "features": [2, 4], "missing_share": 0.7},
    "model": {"width": 16, "layers": 2, "heads": 2, "mlp_ratio": 2, "code_width": 8},
    "optimizer": {"learning_rate": 3e-3},
    "stop": {"every": 4, "max_steps": 12},
    "validation": {"batches": 2},
    "precision": "fp32",
}
JEPA_SETTINGS = {
    "model": {"predictor_layers": 2},
    "objective": {"latent_weight": 1.0},
    "masking": {"policies": ["cells", "columns", "rectangles"], "warmup_steps": 2},
}
TINY_STUDY_SETTINGS = {
    "name": "mine",
    "stop": {"every": 2, "max_steps": 4},
    "scoring": {"rows": 16, "test_rows": 8, "features": 2, "splits": 1, "baselines": []},
}


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str


class SimulatedKill(BaseException):
    """Stands for the death of the process, so no `except Exception` handles it."""


class KillingCallback(TrainerCallback):
    """Lets a trainer make `write_count` writes, and raises SimulatedKill before the next."""

    def __init__(self, write_count):
        self.remaining_writes = write_count

    def before_write(self):
        self.remaining_writes -= 1
        if self.remaining_writes < 0:
            raise SimulatedKill


def make_tiny_recipe(*bases, **changes) -> Recipe:
    """Return a recipe that trains in under a second, with each of `bases` and then `changes` merged into it."""
    values = functools.reduce(merge_trees, [*bases, changes], TINY_SETTINGS)
    return resolve_components(Recipe.model_validate(values))


def load_bundled_recipe(study, arm, **changes) -> Recipe:
    """Return an arm with its real shapes, but with the fast prior and with `changes`."""
    values = load_study(REPOSITORY_ROOT / f"jobs/{study}.yaml").arms[arm].model_dump(exclude_defaults=True)
    fast_prior = {"prior": {"name": "scm", "version": 2}}
    values = functools.reduce(merge_trees, [fast_prior, changes], values)
    return resolve_components(Recipe.model_validate(values))


def make_network(recipe, seed=0):
    return initialize_network(recipe.model, seed)


def make_micro_batches(recipe, step=1, policy="cells"):
    """Return the whole batch of `step` at seed 0, masked with `policy`."""
    tables = make_batch(BatchKey(recipe.prior, Stream(0), step))
    return mask_batch(tables, range(len(tables)), Stream(0), step, policy, recipe.masking, recipe)


def make_steps(recipe, step_count):
    """Yield the micro-batches of each step, of one to three tables."""
    for step in range(1, step_count + 1):
        prior = recipe.prior.model_copy(update={"batch_size": 1 + step % 3})
        tables = make_batch(BatchKey(prior, Stream(0), step))
        yield prepare_step(tables, recipe, Stream(0), step, SINGLE_PROCESS).batches


@contextlib.contextmanager
def count_graphs():
    """Yield a dict that ends up with the numbers of graphs compiled and of graph breaks."""
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    counts = {}
    yield counts
    counts.update(graphs=counters["stats"]["unique_graphs"], graph_breaks=sum(counters["graph_break"].values()))


def generate_batch_future(key):
    """Serve as a `BatchSource` that generates each batch on the calling thread."""
    future = Future()
    future.set_result(make_packed_batch(key))
    return future


def train_in_directory(path, recipe, seed=0, source=generate_batch_future, callback=None) -> TrainingResult:
    """Train one run on the CPU, with `path` as its directory."""
    return run_training(recipe, seed, RunDirectory(Location.from_address(path)), source, SINGLE_PROCESS, callback)


def read_all_files(directory):
    """Return the content of each file below `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_cli(*arguments) -> CliResult:
    """Call the command line's real entry point in this process."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    signal_handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with (
        mock.patch.object(sys, "argv", ["tabjepa", *map(str, arguments)]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    for number, handler in signal_handlers.items():
        signal.signal(number, handler)
    return CliResult(exit_info.value.code, stdout.getvalue(), stderr.getvalue())


def write_study_file(directory, arms, *bases, **common):
    """Write study.yaml, which runs in seconds, with each of `bases` and then `common` merged in. Return its path."""
    values = functools.reduce(merge_trees, [TINY_STUDY_SETTINGS, *bases, common], TINY_SETTINGS) | {"arms": arms}
    path = directory / "study.yaml"
    path.write_text(yaml.safe_dump(values, sort_keys=False))
    return path


def run_local_study(file, *overrides, output_directory=None) -> CliResult:
    """Run the study `file` with --local and --set `overrides`, by default into the directory `out` beside it.

    The report's sections are skipped, since drawing its figures takes longer than the training.
    """
    output_directory = output_directory or file.parent / "out"
    options = [f"--set={override}" for override in overrides]
    with mock.patch("tabjepa.report.page.build_sections", return_value={}):
        return run_cli("run", file, "--local", "--out", output_directory, *options)


@contextlib.contextmanager
def kill_at_write(count, path_substring=""):
    """Allow `count` writes to paths that contain `path_substring`, and raise SimulatedKill in place of the next.

    Leases and cached tables are not counted. The body of the `with` statement must end with that exception.
    """
    write_bytes = Location.write_bytes
    callback = KillingCallback(count)

    def write_or_kill(location, *arguments, **options):
        is_exempt = "_leases" in location.path or "_tables" in location.path
        if path_substring in location.path and not is_exempt:
            callback.before_write()
        return write_bytes(location, *arguments, **options)

    with mock.patch.object(Location, "write_bytes", write_or_kill), pytest.raises(SimulatedKill):
        yield
