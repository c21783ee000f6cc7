"""Helpers that write table files and read them back through the product."""

import io
import warnings

import pandas as pd

from tabjepa.tables.io.reader import read_table
from tests.support.helpers import run_cli

# y = 10x + 2
LINEAR_CSV = "x,y\n" + "".join(f"{x},{10 * x + 2}\n" for x in range(1, 65))
# y = 30 * size + 21, which sums to 29283.
SALES_CSV = "item,size,y\n" + "".join(f"{'ab'[size % 2]},{size},{30 * size + 21}\n" for size in range(1, 44))


def write_csv_files(directory, **contents):
    """Write each text or bytes argument to NAME.csv, and return the paths in order."""
    paths = []
    for name, content in contents.items():
        path = directory / f"{name}.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        paths.append(path)
    return paths


def run_predict(directory, train, test, *options, target="y"):
    """Run `tabjepa predict` on two CSV texts, and return its output as strings, and its standard error."""
    result = run_cli("predict", *write_csv_files(directory, train=train, test=test), "--target", target, *options)
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout), dtype=str, keep_default_na=False), result.stderr


def read_column(directory, cells, separator=",", other_cells=None):
    """Write `cells` as the first of two columns, and return the column as it is read, and the text of all warnings."""
    table = pd.DataFrame({"a": cells, "b": other_cells or "x"})
    (path,) = write_csv_files(directory, table=table.to_csv(index=False, sep=separator))
    with warnings.catch_warnings(record=True, action="always") as records:
        column = read_table(path)["a"]
    return column, " ".join(str(record.message) for record in records)
