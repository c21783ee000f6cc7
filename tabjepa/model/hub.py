"""Downloading a checkpoint from the Hugging Face Hub."""

import re
from pathlib import Path

from tabjepa.errors import InputError
from tabjepa.extras import require_extra

HUB_PREFIX = "hf://"
# No segment of the directory may be `.` or `..`.
HUB_URI_PATTERN = re.compile(
    r"hf://(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>[\w.-]+))?(?P<directory>(?:/(?!\.\.?(?:/|$))[\w.-]+)*)/?"
)
CHECKPOINT_FILE_PATTERNS = ("config.json", "model.safetensors", "code/*")
MAX_CAUSE_LENGTH = 300


def download_from_hub(uri: str) -> Path:
    """Download only the checkpoint's files, and return its directory in the hub's cache.

    Args:
        uri: `hf://OWNER/REPOSITORY[@REVISION][/DIRECTORY]`.

    Raises:
        InputError: If `uri` is malformed or the download fails.
    """
    match = HUB_URI_PATTERN.fullmatch(uri)
    if match is None:
        raise InputError(f"{uri} should be hf://OWNER/REPOSITORY[@REVISION][/DIRECTORY]")
    require_extra("huggingface_hub", uri)
    import huggingface_hub

    directory = match["directory"].lstrip("/")
    patterns = [f"{directory}/{pattern}".lstrip("/") for pattern in CHECKPOINT_FILE_PATTERNS]
    try:
        snapshot = huggingface_hub.snapshot_download(
            match["repository"], revision=match["revision"], allow_patterns=patterns
        )
    except Exception as error:  # the library's errors have no common base class
        cause = " ".join(str(error).split())[:MAX_CAUSE_LENGTH]
        raise InputError(f"cannot fetch {uri}: {cause}") from None
    return Path(snapshot, directory)
