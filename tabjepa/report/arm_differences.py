"""The settings and the custom code in which the arms differ from the reference arm."""

import difflib
import importlib.util
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tabjepa.components.spec import iterate_components
from tabjepa.report.results import ReportData
from tabjepa.report.tables import ReportTable, format_names
from tabjepa.study.specification import EXECUTION_SECTIONS
from tabjepa.study.trees import flatten_tree
from tabjepa.training.recipe import Recipe

MAX_LISTING_LINES = 300
MAX_VALUE_LENGTH = 80
DIGEST_PREFIX_LENGTH = 8


@dataclass(frozen=True)
class CodeListing:
    """A file of custom code, as the report shows it.

    Attributes:
        title: The file's path, and the arms that use this version of it.
        text: The source code, or a unified diff against the reference arm's version.

    """

    title: str
    text: str


def make_changes_table(data: ReportData) -> ReportTable:
    """Tabulate each setting in which an arm differs from the reference arm."""
    recipes = data.manifest.recipes
    reference_arm = data.reference_arm
    reference_settings = _flatten_settings(recipes[reference_arm])
    rows = []
    for arm in data.manifest.active_arms:
        if arm == reference_arm:
            continue
        settings = _flatten_settings(recipes[arm])
        keys = [key for key in settings | reference_settings if settings.get(key) != reference_settings.get(key)]
        if recipes[arm].prior.is_custom or recipes[reference_arm].prior.is_custom:
            keys = [key for key in keys if key != "prior.version"]  # A custom prior has no versions.
        for key in keys:
            rows.append([arm, key, _format_setting(settings, key), _format_setting(reference_settings, key)])
        if not keys:
            rows.append([arm, "none", None, None])
    columns = ["arm", "setting", "value", f"in {reference_arm}"]
    return ReportTable(f"How the arms differ from {reference_arm}", pd.DataFrame(rows, columns=columns))


def _flatten_settings(recipe: Recipe) -> dict[str, Any]:
    excluded: dict[str, Any] = dict.fromkeys(EXECUTION_SECTIONS, True)
    excluded["validation"] = {"prior", "support"}  # A study sets these to the same values for all arms.
    return flatten_tree(recipe.model_dump(mode="json", exclude=excluded))


def _format_setting(settings: dict[str, Any], key: str) -> str | None:
    value = settings.get(key)
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if key.endswith("sha256"):
        return f"#{text[:DIGEST_PREFIX_LENGTH]}"
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[:MAX_VALUE_LENGTH]}..."


def list_code_changes(data: ReportData) -> list[CodeListing]:
    """List each custom file that only one of an arm and the reference arm has, and a diff of each edited file."""
    reference_arm = data.reference_arm
    reference_files = _get_source_files(data, reference_arm)
    arms_by_version = defaultdict(list)
    for arm in data.manifest.active_arms:
        files = _get_source_files(data, arm)
        for path, source in (reference_files | files).items():
            if files.get(path) != reference_files.get(path):
                arms_by_version[path, source].append(arm if path in files else reference_arm)

    listings = []
    for (path, source), arms in arms_by_version.items():
        lines = source.splitlines()
        if path in reference_files and reference_files[path] != source:
            reference_lines = reference_files[path].splitlines()
            lines = list(difflib.unified_diff(reference_lines, lines, reference_arm, arms[0], lineterm=""))
        omitted_count = len(lines) - MAX_LISTING_LINES
        if omitted_count > 0:
            lines[MAX_LISTING_LINES:] = [f"... and {omitted_count} more lines; see _code in the study directory"]
        listings.append(CodeListing(f"{path}, in {format_names(dict.fromkeys(arms))}", "\n".join(lines)))
    return listings


def _get_source_files(data: ReportData, arm: str) -> dict[str, str]:
    files = {}
    for key, spec in iterate_components(data.manifest.arms[arm].recipe):
        if spec.sha256 in data.source_code and not key.startswith("validation."):
            for path, source in data.source_code[spec.sha256].files.items():
                files[path] = importlib.util.decode_source(source)
    return files
