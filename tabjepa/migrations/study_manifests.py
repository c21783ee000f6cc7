"""Reading the `study.json` of earlier releases.

Two numbers describe a stored study. `format_version` is the layout of the file. `edition` is the edition of the bundled
studies that the directory was created with: a bundled study that has changed keeps its first values under `formerly`,
and those apply to directories of the first edition.
"""

import copy
from typing import Any

MANIFEST_FORMAT_VERSION = 2
FIRST_EDITION = 1
CURRENT_EDITION = 2


def upgrade_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `study.json` in the current format."""
    upgraded = copy.deepcopy(content)
    if content["format_version"] == 1:
        for arm in upgraded["arms"].values():
            arm["recipe"]["prior"]["version"] = arm.pop("prior_version")
    upgraded["format_version"] = MANIFEST_FORMAT_VERSION
    upgraded.setdefault("edition", FIRST_EDITION)
    return upgraded
