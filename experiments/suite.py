"""Download the experiments' datasets from OpenML, and write them as a suite directory.

Usage: python -m experiments.suite OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import pandas as pd

from tabjepa.evaluation.suites import fetch_suite, load_suite

# Settings are chosen on `tune`, and reported on `test`.
OPENML_IDS_BY_SPLIT = {
    "tune": [
        3, 15, 23, 28, 29, 31, 32, 37, 38, 44, 182, 188, 1461, 1464, 1475, 1489, 1494, 1497, 40966, 40982, 44055, 44056,
        44125, 44126, 44132, 44136, 44138, 44147, 45042, 46904, 46906, 46907, 46910, 46913, 46917, 46921, 46934, 46942,
        46963, 46964,
    ],
    "test": [
        11, 12, 14, 16, 18, 22, 46, 50, 54, 458, 469, 1049, 1050, 1053, 1063, 1067, 1068, 1462, 1480, 1487, 1501, 1510,
        6332, 23381, 40975, 40979, 40983, 40984, 44122, 44133, 44134, 44137, 44140, 44141, 44142, 46923, 46927, 46931,
        46941, 46949, 46954, 46956,
    ],
}  # fmt: skip


def write_suite(output_directory: Path, openml_ids_by_split: dict[str, list[int]]) -> None:
    """Write a Parquet file for each dataset, and index.csv."""
    split_by_id = {str(openml_id): split for split, ids in openml_ids_by_split.items() for openml_id in ids}
    fetch_suite(f"openml:{','.join(split_by_id)}")
    output_directory.mkdir(parents=True, exist_ok=True)
    index_rows = []
    for dataset in load_suite("paper"):  # which has the paper's names and tasks
        if dataset.openml_id not in split_by_id:
            continue
        features, target = dataset.read_table()
        file_name = f"{dataset.openml_id}.parquet"
        pd.concat([features, target], axis=1).to_parquet(output_directory / file_name, index=False)
        index_rows.append(
            {
                "name": dataset.name,
                "file": file_name,
                "benchmark": dataset.benchmark,
                "openml_id": dataset.openml_id,
                "task": dataset.task,
                "target": target.name,
                "split": split_by_id[dataset.openml_id],
                "rows": features.shape[0],
                "features": features.shape[1],
            }
        )
    pd.DataFrame(index_rows).to_csv(output_directory / "index.csv", index=False)


if __name__ == "__main__":
    write_suite(Path(sys.argv[1]), OPENML_IDS_BY_SPLIT)
