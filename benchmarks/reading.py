"""Compare the CPU time to read well-formed CSV files with that of an earlier commit.

Usage: python -m benchmarks.reading COMMIT
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.checkouts import extract_commit
from tests.support.processes import REPOSITORY_ROOT

ROW_COUNT = 100_000
TEXT_ROW_COUNT = 20_000
SMALL_ROW_COUNT = 200
# Runs in a checkout, and prints the shortest of three times for each file.
TIMING_SCRIPT = """
import gc, pathlib, sys, time, timeit

if pathlib.Path("tabjepa/tables/io/reader.py").exists():
    from tabjepa.tables.io.reader import read_table
else:  # the module at commit 02389b7
    from tabjepa.tables.files import read_table

for file in map(pathlib.Path, sys.argv[1:]):
    print(min(timeit.repeat(lambda: read_table(file), gc.enable, time.process_time, repeat=3, number=1)))
"""


def make_tables() -> dict[str, pd.DataFrame]:
    """Return tables of several shapes and column types, by name."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefghij"), (5_000, 6))])
    numeric = pd.DataFrame(rng.standard_normal((ROW_COUNT, 10)).round(4)).add_prefix("x")
    mixed = numeric.iloc[:, :3].assign(
        count=rng.integers(100, size=ROW_COUNT),
        half_missing=numeric["x5"].where(numeric["x6"] > 0),
        town=rng.choice(words[:30], ROW_COUNT),
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(2_000, size=ROW_COUNT), "D"),
    )
    review_words = rng.choice(words, (TEXT_ROW_COUNT, 2, 15))  # [rows, lines, words]
    reviews = ["\n".join(" ".join(line) for line in lines) for lines in review_words]
    return {
        "numeric": numeric,
        "mixed": mixed,
        "multiline text": mixed[:TEXT_ROW_COUNT].assign(review=reviews),
        "wide": pd.DataFrame(rng.standard_normal((SMALL_ROW_COUNT, 500)).round(4)).add_prefix("x"),
        "small": mixed[:SMALL_ROW_COUNT],
    }


def measure_read_seconds(checkout: Path, files: list[Path]) -> list[float]:
    """Return the CPU time that the code in `checkout` takes to read each of `files`."""
    output = subprocess.check_output([sys.executable, "-c", TIMING_SCRIPT, *files], cwd=checkout)
    return [float(line) for line in output.splitlines()]


def main(commit: str) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        files = []
        for name, table in make_tables().items():
            file = Path(temp_directory, f"{name}.csv")
            table.to_csv(file, index=False)
            files.append(file)
        baseline_times = measure_read_seconds(extract_commit(commit, Path(temp_directory, "checkout")), files)
        current_times = measure_read_seconds(REPOSITORY_ROOT, files)
    for file, baseline_seconds, seconds in zip(files, baseline_times, current_times, strict=True):
        print(f"{file.stem}: {1000 * seconds:.0f} ms, {seconds / baseline_seconds:.2f} of the baseline's time")


if __name__ == "__main__":
    main(sys.argv[1])
