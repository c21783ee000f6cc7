"""Decoders of file formats: text, spreadsheets, ARFF and Parquet."""

import csv
import datetime
import io
import logging
import re
from pathlib import Path

import pandas as pd
import pyarrow as pa

from tabjepa.errors import InputError
from tabjepa.tables.parsing.column_format import parse_column

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
# Spreadsheets are compressed, and far slower to read than their size suggests.
MAX_SPREADSHEET_BYTES = 2**26
# From this magnitude on, float64 cannot represent every integer.
FLOAT64_INTEGER_LIMIT = 2**53
# The group is the declaration up to the attribute's type.
ARFF_DATE_ATTRIBUTE_PATTERN = r"(?im)^(\s*@attribute\s+(?:'[^']*'|\"[^\"]*\"|\S+)\s+)date\b.*$"

logger = logging.getLogger(__name__)


def read_text(path: Path) -> str:
    """Read a file in UTF-8 or an encoding that Excel writes (UTF-16, Windows-1252, MacRoman), with LF line endings."""
    import ftfy

    try:
        text, _ = ftfy.guess_bytes(path.read_bytes())
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not readable text: {error}") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def convert_spreadsheet_to_csv(path: Path) -> str:
    """Return the first nonempty sheet of a workbook as comma-separated text."""
    from python_calamine import CalamineError, CalamineWorkbook

    if path.stat().st_size > MAX_SPREADSHEET_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {MAX_SPREADSHEET_BYTES // 2**20} MiB for a spreadsheet; "
            "save it as CSV or Parquet"
        )
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = [sheet for sheet in map(workbook.get_sheet_by_name, workbook.sheet_names) if sheet.width]
            rows = sheets[0].to_python() if sheets else []
    except CalamineError as error:
        raise InputError(f"{path} is not a readable spreadsheet: {error}") from None
    if len(sheets) > 1:
        logger.warning("%s has %d sheets; reading %r", path, len(sheets), sheets[0].name)
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_convert_spreadsheet_cell, row) for row in rows)
    return buffer.getvalue()


def read_arff(path: Path) -> pd.DataFrame:
    """Read an ARFF file. Nominal attributes become categoricals with their levels in the declared order."""
    import arff

    # The library does not support dates, so they are declared as strings and inferred like any other text.
    text = re.sub(ARFF_DATE_ATTRIBUTE_PATTERN, r"\1STRING", read_text(path))
    try:
        document = arff.loads(text)
    except (arff.ArffException, ValueError) as error:
        raise InputError(f"{path} is not a readable ARFF file: {str(error) or type(error).__name__}") from None
    if not document["data"]:
        raise InputError(f"{path} has a header but no rows")
    frame = pd.DataFrame(document["data"], columns=[name for name, _ in document["attributes"]])
    for name, attribute_type in document["attributes"]:
        if isinstance(attribute_type, list):
            frame[name] = pd.Categorical(frame[name], categories=list(dict.fromkeys(attribute_type)))
        elif attribute_type == "STRING":
            frame[name] = parse_column(frame[name].fillna("").astype(str), path)
        else:
            frame[name] = frame[name].astype(float)
    return frame


def read_parquet(path: Path) -> pd.DataFrame:
    """Read a Parquet file. Column names become strings, and decimals become floats."""
    try:
        frame = pd.read_parquet(path)
        for name, column in frame.items():
            if column.dtype == object and pd.api.types.infer_dtype(column) == "decimal":
                frame[name] = column.astype(float)
            elif column.dtype.kind == "f" and column.abs().max() >= FLOAT64_INTEGER_LIMIT:
                # pandas converts integers with missing values to floats, which would merge long ids.
                frame[name] = pd.read_parquet(path, columns=[name], dtype_backend="numpy_nullable")[name].array
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None
    if frame.empty:
        raise InputError(f"{path} has no rows")
    frame.attrs.clear()
    return frame.rename(columns=str)


def _convert_spreadsheet_cell(cell: object) -> object:
    """Return an object whose `str` the parsers understand. Spreadsheets store integers as floats."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < FLOAT64_INTEGER_LIMIT:
        return int(cell)
    return pd.Timedelta(cell) if isinstance(cell, datetime.timedelta) else cell
