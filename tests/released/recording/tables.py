"""The synthetic tables on which the fixtures are fitted and scored."""

from pathlib import Path

import numpy as np
import pandas as pd

NUMERIC_COLUMNS = ["weight", "height", "count"]
POSITIVE_WORDS = ["sturdy", "bright", "quiet", "fast"]
NEGATIVE_WORDS = ["broken", "dull", "noisy", "slow"]
NOUNS = ["kettle", "lamp", "printer", "heater", "radio", "blender"]


def make_table(row_count: int, seed: int) -> pd.DataFrame:
    """Return a table with a column of each type, and the targets `price`, `grade` and `shelf` (14 classes)."""
    rng = np.random.default_rng(seed)
    weight = rng.normal(10, 2, row_count)
    height = rng.normal(0, 1, row_count)
    count = rng.integers(0, 6, row_count)
    brand = rng.integers(0, 16, row_count)
    day = rng.integers(0, 700, row_count)
    is_positive = rng.random(row_count) < 0.5
    adjectives = np.where(is_positive, rng.choice(POSITIVE_WORDS, row_count), rng.choice(NEGATIVE_WORDS, row_count))
    nouns = rng.choice(NOUNS, (row_count, 2))
    sold = pd.Timestamp("2020-01-01") + pd.to_timedelta(day * 24 + rng.integers(0, 24, row_count), unit="h")
    signal = weight / 2 + height + 2 * is_positive + day / 350 + brand / 8 + 3 * (count == 0)
    signal += rng.normal(0, 0.3, row_count)
    return pd.DataFrame(
        {
            "weight": weight,
            "height": np.where(rng.random(row_count) < 0.1, np.nan, height),
            "count": count,
            "color": rng.choice(["red", "green", "blue"], row_count),
            "brand": [f"B{index}" for index in brand],
            "in_stock": rng.random(row_count) < 0.5,
            "length": [f"{length:.2f}" for length in rng.uniform(20, 90, row_count)],
            "sold": sold.tz_localize("UTC").tz_convert("Europe/Paris"),
            "listed": (sold - pd.Timedelta(days=30)).strftime("%d/%m/%Y"),
            "delay": pd.to_timedelta(rng.integers(60, 9000, row_count), unit="s"),
            "review": [f"a {word} {pair[0]} with a {pair[1]}" for word, pair in zip(adjectives, nouns, strict=True)],
            "price": np.exp(signal / 3),
            "grade": np.array(["low", "middle", "high"])[np.digitize(signal, [7.5, 9.5])],
            "shelf": np.digitize(signal, np.linspace(6, 11, 13)),
        }
    )


def write_suite(directory: Path) -> None:
    """Write a suite with a numeric table for each task."""
    directory.mkdir()
    table = make_table(60, seed=2)
    table[[*NUMERIC_COLUMNS, "price"]].to_csv(directory / "prices.csv", index=False)
    table[[*NUMERIC_COLUMNS, "grade"]].to_csv(directory / "grades.csv", index=False)
    rows = ["name,file,task,target", "prices,prices.csv,regression,price", "grades,grades.csv,classification,grade"]
    (directory / "index.csv").write_text("\n".join(rows) + "\n")


def write_text_suite(directory: Path) -> None:
    """Write a suite with one table that has a text column."""
    directory.mkdir()
    table = make_table(60, seed=3)
    table[[*NUMERIC_COLUMNS, "color", "review", "price"]].to_csv(directory / "reviews.csv", index=False)
    rows = ["name,file,task,target,text_columns", "reviews,reviews.csv,regression,price,review"]
    (directory / "index.csv").write_text("\n".join(rows) + "\n")
