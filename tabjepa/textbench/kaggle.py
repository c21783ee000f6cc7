"""Preparation of a suite directory from the raw Kaggle files of TextTabBench's 13 datasets."""

import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import pandas as pd
import yaml

from tabjepa.errors import InputError
from tabjepa.extras import require_extra
from tabjepa.settings import Settings
from tabjepa.tables.column_names import find_columns
from tabjepa.tables.io.reader import read_records
from tabjepa.tables.io.writer import write_table
from tabjepa.textbench.cleaning import CLEANING_FUNCTIONS

CATALOG_PATH = Path(__file__).with_name("catalog.yaml")
SAMPLE_SEED = 42
INDEX_COLUMNS = ("name", "file", "benchmark", "task", "target", "text_columns")
# The name that pandas gives to a row index that was saved without a name.
SAVED_INDEX_COLUMN = "Unnamed: 0"

logger = logging.getLogger(__name__)


class CatalogEntry(Settings):
    """The source of a dataset, and the parameters of the cleaning steps that all datasets share.

    Attributes:
        kaggle_handle: OWNER/DATASET, or the name of a competition.
        file: The name of the raw file.
        task: "classification" or "regression".
        target: The name of the target column.
        shape: The numbers of rows and features that TextTabBench reports.
        text_columns: The names of the free-text columns.
        dropped_columns: The names of the columns to remove, such as ids and columns that leak the target.
        max_row_count: The size of the random sample that is drawn before cleaning, or None for all rows.
        max_missing_fraction: A column with a larger fraction of missing values is removed.
        date_columns: The names of the columns to convert to Unix time.
    """

    kaggle_handle: str
    file: str
    task: str
    target: str
    shape: tuple[int, int]
    text_columns: tuple[str, ...]
    dropped_columns: tuple[str, ...] = ()
    max_row_count: int | None = None
    max_missing_fraction: float = 0.5
    date_columns: tuple[str, ...] = ()


@cache
def load_catalog() -> dict[str, CatalogEntry]:
    """Return the entry of each dataset by name."""
    entries = yaml.safe_load(CATALOG_PATH.read_bytes())
    return {name: CatalogEntry.model_validate(entry) for name, entry in entries.items()}


def prepare_suite(names: Sequence[str], raw_directory: Path | None, output_directory: Path) -> dict[str, str]:
    """Add the datasets that a suite directory lacks.

    Args:
        names: The datasets to prepare. If empty, all are prepared.
        raw_directory: A directory with the raw files anywhere below it, or None to download them from Kaggle.
        output_directory: The suite directory, which gets a Parquet file for each dataset, and `index.csv`.

    Returns:
        The error message of each dataset that could not be prepared.

    Raises:
        InputError: If a name is unknown, or there is no way to get the raw files.
    """
    catalog = load_catalog()
    for name in names:
        if name not in catalog:
            raise InputError(f"there is no dataset {name!r}; choose from {', '.join(catalog)}")
    if raw_directory is None:
        require_extra("kagglehub", "downloading from Kaggle")
    elif not raw_directory.is_dir():
        raise InputError(f"{raw_directory} is not a directory")

    index_path = output_directory / "index.csv"
    index_records = read_records(index_path, INDEX_COLUMNS).to_dict("records") if index_path.exists() else []
    errors = {}
    for name in dict.fromkeys(names or catalog):
        entry = catalog[name]
        table_path = output_directory / f"{name}.parquet"
        if not table_path.exists():
            try:
                raw_path = _find_raw_file(name, entry, raw_directory)
                write_table(table_path, _prepare_table(name, entry, raw_path))
            except InputError as error:
                errors[name] = str(error)
                continue
        if not any(record["name"] == name for record in index_records):
            values = (name, table_path.name, "TextTabBench", entry.task, entry.target, "|".join(entry.text_columns))
            index_records.append(dict(zip(INDEX_COLUMNS, values, strict=True)))
            write_table(index_path, pd.DataFrame(index_records))
    return errors


def _prepare_table(name: str, entry: CatalogEntry, raw_path: Path) -> pd.DataFrame:
    """Read and clean a raw file, and log how its shape compares with the published one."""
    try:
        table = _read_raw_sample(raw_path, entry.max_row_count)
        # Missing values are counted before rows are filtered, and duplicates are found before ids are dropped.
        sparse_columns = table.columns[table.isna().mean() > entry.max_missing_fraction]
        table = table.drop_duplicates()
        if name in CLEANING_FUNCTIONS:
            table = CLEANING_FUNCTIONS[name](table)
        table = table.assign(**{column: _parse_unix_seconds(table[column]) for column in entry.date_columns})
    except KeyError as error:
        raise InputError(f"{raw_path} lacks the column {error}; is it the file of {entry.kaggle_handle}?") from None
    except ValueError as error:
        raise InputError(f"cannot read {raw_path}: {error}") from None

    target, *text_columns = find_columns([entry.target, *entry.text_columns], list(table), raw_path)
    table = table.dropna(subset=[target])
    constant_columns = table.columns[table.nunique() < 2]
    dropped_columns = {*sparse_columns, *constant_columns, *entry.dropped_columns, SAVED_INDEX_COLUMN}
    table = table.drop(columns=list(dropped_columns - {target, *text_columns}), errors="ignore")

    shape = (len(table), table.shape[1] - 1)
    if shape == entry.shape:
        logger.info("%s: %d rows and %d features", name, *shape)
    else:
        logger.info("%s: %d rows and %d features, but TextTabBench reports %d and %d", name, *shape, *entry.shape)
    return table


def _read_raw_sample(path: Path, max_row_count: int | None) -> pd.DataFrame:
    # Some of Kaggle's files are too large or too irregular for `read_table`.
    separator = "\t" if path.suffix == ".tsv" else ","
    table = pd.read_csv(path, sep=separator, low_memory=False, encoding_errors="replace")
    if max_row_count and len(table) > max_row_count:
        return table.sample(max_row_count, random_state=SAMPLE_SEED)
    return table


def _find_raw_file(name: str, entry: CatalogEntry, raw_directory: Path | None) -> Path:
    """Return the dataset's raw file. A subdirectory with the dataset's name takes precedence."""
    if raw_directory is None:
        directory = _download_dataset(entry.kaggle_handle)
    elif (raw_directory / name).is_dir():
        directory = raw_directory / name
    else:
        directory = raw_directory
    paths = [path for path in directory.rglob("*") if path.name.casefold() == entry.file.casefold() and path.is_file()]
    if len(paths) != 1:
        raise InputError(f"expected one {entry.file} from {entry.kaggle_handle} in {directory}, found {len(paths)}")
    return paths[0]


def _download_dataset(kaggle_handle: str) -> Path:
    import kagglehub

    download = kagglehub.dataset_download if "/" in kaggle_handle else kagglehub.competition_download
    try:
        return Path(download(kaggle_handle))
    except Exception as error:  # The client raises many exception types.
        cause = " ".join(str(error).split())
        raise InputError(f"cannot download {kaggle_handle}: {cause:.300}") from None


def _parse_unix_seconds(column: pd.Series) -> pd.Series:
    timestamps = pd.to_datetime(column, format="mixed", errors="coerce", utc=True)
    return (timestamps - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
