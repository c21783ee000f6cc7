"""The dataset-specific cleaning steps of TextTabBench. `kaggle` applies the steps that all datasets share."""

from collections.abc import Callable

import pandas as pd

DECIMAL_PATTERN = r"(\d+(?:\.\d+)?)"
RARE_COMPANY_RESPONSES = ("Closed", "In progress", "Untimely response", "Closed with relief")
RARE_CARD_CLASSES = ("DREAM", "DEATHKNIGHT")
SPOTIFY_GENRES = ("pop", "rock", "hip-hop", "jazz", "classical", "metal", "electronic", "indie", "r-n-b", "country")
MIN_BEER_REVIEW_COUNT = 5
MAX_PERMIT_APPROVAL_DAYS = 999


def _clean_customer_complaints(table: pd.DataFrame) -> pd.DataFrame:
    table = table[~table["Company response to consumer"].isin(RARE_COMPANY_RESPONSES)]
    return table.assign(**{"ZIP code": _extract_number(table["ZIP code"], r"^(\d{3})")})


def _clean_hs_cards(table: pd.DataFrame) -> pd.DataFrame:
    return table[~table["player_class"].isin(RARE_CARD_CLASSES)]


def _clean_spotify(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["track_genre"].isin(SPOTIFY_GENRES)]


def _clean_airbnb(table: pd.DataFrame) -> pd.DataFrame:
    amounts = {
        str(name): _extract_number(column.str.replace(",", ""))
        for name, column in table.items()
        if _has_only_prices_or_percentages(column)
    }
    return table.assign(**amounts)


def _clean_beer(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["number_of_reviews"] >= MIN_BEER_REVIEW_COUNT]


def _clean_laptops(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(Price=_concatenate_digits(table["Price"]))


def _clean_sf_permits(table: pd.DataFrame) -> pd.DataFrame:
    approval_days = (pd.to_datetime(table["Issued Date"]) - pd.to_datetime(table["Filed Date"])).dt.days
    coordinates = table["Location"].astype("string").str.extract(r"(-?[\d.]+),\s*(-?[\d.]+)").astype(float)
    table = table.assign(
        time_to_approve=approval_days, Location_Latitude=coordinates[0], Location_Longitude=coordinates[1]
    )
    return table[approval_days.between(0, MAX_PERMIT_APPROVAL_DAYS)]


def _clean_wine(table: pd.DataFrame) -> pd.DataFrame:
    table = table.assign(
        ABV=_extract_number(table["ABV"]),
        Vintage=_extract_number(table["Vintage"]),
        Price=_concatenate_digits(table["Price"]),
    )
    return table.dropna(subset="ABV")


def _extract_number(column: pd.Series, pattern: str = DECIMAL_PATTERN) -> pd.Series:
    """Return the first match of `pattern` in each cell as a float."""
    return column.astype("string").str.extract(pattern)[0].astype(float)


def _concatenate_digits(column: pd.Series) -> pd.Series:
    """Return the number that all digits of each cell form, so that "£15.99" gives 1599."""
    return _extract_number(column.astype("string").str.replace(r"\D", "", regex=True))


def _has_only_prices_or_percentages(column: pd.Series) -> bool:
    cells = column.dropna().astype("string")
    return not cells.empty and bool(cells.str.fullmatch(r"\$[\d,.]+|[\d.]+%").all())


CLEANING_FUNCTIONS: dict[str, Callable[[pd.DataFrame], pd.DataFrame]] = {
    "customer_complaints": _clean_customer_complaints,
    "hs_cards": _clean_hs_cards,
    "spotify": _clean_spotify,
    "airbnb": _clean_airbnb,
    "beer": _clean_beer,
    "laptops": _clean_laptops,
    "sf_permits": _clean_sf_permits,
    "wine": _clean_wine,
}
