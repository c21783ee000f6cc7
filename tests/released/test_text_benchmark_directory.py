"""An unfinished text benchmark directory of an earlier release continues to the scores that the release reached."""

from pathlib import Path

from tests.released.observations import observe_text_benchmark
from tests.released.support import assert_matches, read_expected
from tests.support.helpers import run_cli

TOLERANCE = 1e-4


def test_text_benchmark_keeps_stored_cells_and_adds_missing_ones(enter_stored_copy):
    enter_stored_copy("708e0a1")
    expected = read_expected("708e0a1")["text_benchmark"]
    stored_cells = {path: path.read_bytes() for path in Path("text-benchmark/cells").iterdir()}
    assert 0 < len(stored_cells) < len(expected["outcome"])

    result = run_cli(*expected["command"])

    assert result.exit_code == 0, result.stderr
    assert {path: path.read_bytes() for path in stored_cells} == stored_cells
    assert_matches(observe_text_benchmark(Path("text-benchmark")), expected["outcome"], TOLERANCE)
