"""The manifest of a study directory, `study.json`."""

import json
from typing import Annotated

from pydantic import Field, JsonValue, ValidationError

from tabjepa.errors import CorruptFileError, InputError
from tabjepa.evaluation.scoring_settings import Contrast, ScoringSettings
from tabjepa.migrations.study_manifests import CURRENT_EDITION, MANIFEST_FORMAT_VERSION, upgrade_manifest
from tabjepa.model.settings import ALLOW_IGNORED_KEYS
from tabjepa.settings import Settings
from tabjepa.storage import Location
from tabjepa.study.search_space import SearchSpace
from tabjepa.study.settings import VerdictSettings
from tabjepa.study.specification import Run, RunId
from tabjepa.training.recipe import Recipe


class ArmRecord(Settings):
    """What the manifest stores of one arm.

    Attributes:
        recipe: The arm's settings.
        seeds: Every seed that a submission has requested for it.
        search: Its search space, if it is tuned.
        winner: The values that the search chose, by dotted key. They are also in `recipe`.
        dropped: Whether the latest submission left the arm out.
    """

    recipe: Recipe
    seeds: tuple[int, ...]
    search: SearchSpace | None = None
    winner: dict[str, JsonValue] | None = None
    dropped: bool = False


class StudyManifest(Settings):
    """Every run that any submission to a study directory has requested, and how the runs are compared.

    Attributes:
        format_version: The version of the file's layout.
        id: A random identifier, which stays the same when the directory is moved.
        name: The name of the study at its first submission.
        scoring: The suite, protocol and baselines.
        arms: The record of each arm.
        contrast: The first contrast that was named.
        suite_sha256: The digest of the suite's files, if the suite is a directory.
        later_contrasts: Further contrasts, each named while every earlier one had a dropped arm.
        verdict: When the comparison is conclusive.
        edition: The edition of the bundled studies that the directory was created with.
    """

    format_version: int = MANIFEST_FORMAT_VERSION
    id: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    name: str
    scoring: ScoringSettings
    arms: dict[str, ArmRecord]
    contrast: Contrast | None = None
    suite_sha256: str | None = None
    later_contrasts: tuple[Contrast, ...] = ()
    verdict: VerdictSettings = VerdictSettings()
    edition: int = CURRENT_EDITION

    @property
    def active_arms(self) -> list[str]:
        """The arms of the latest submission."""
        return [name for name, arm in self.arms.items() if not arm.dropped]

    @property
    def primary_contrast(self) -> Contrast | None:
        """The earliest contrast that has no dropped arm."""
        dropped_arms = {name for name, arm in self.arms.items() if arm.dropped}
        for contrast in (self.contrast, *self.later_contrasts):
            if contrast is not None and dropped_arms.isdisjoint({contrast.a, contrast.b}):
                return contrast
        return None

    @property
    def recipes(self) -> dict[str, Recipe]:
        """The recipe of each arm."""
        return {name: arm.recipe for name, arm in self.arms.items()}

    @property
    def runs(self) -> list[Run]:
        """All runs, including those of dropped arms, ordered by arm first."""
        recipes = self.recipes
        return [Run.from_recipes(recipes, name, seed) for name, arm in self.arms.items() for seed in arm.seeds]

    def get_run(self, run_id: RunId) -> Run:
        """Return the run with the identity `run_id`."""
        return Run.from_recipes(self.recipes, run_id.arm, run_id.seed)


def read_manifest_file(file: Location) -> StudyManifest:
    """Read a `study.json` of this or any earlier release.

    Raises:
        InputError: A newer release wrote the file.
        CorruptFileError: The file cannot be parsed.
    """
    try:
        content = json.loads(file.read_bytes())
        if content["format_version"] > MANIFEST_FORMAT_VERSION:
            raise InputError(f"{file.parent} was written by a newer tabjepa. Upgrade to open it")
        return StudyManifest.model_validate(upgrade_manifest(content), context=ALLOW_IGNORED_KEYS)
    except (AttributeError, KeyError, TypeError, UnicodeError, ValidationError, json.JSONDecodeError) as error:
        raise CorruptFileError(
            f"{file} is corrupt, or from a newer tabjepa: {error}. "
            "It can only be restored from a backup. The checkpoint in each run's final/ still loads"
        ) from None
