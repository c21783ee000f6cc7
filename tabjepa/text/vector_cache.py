"""An on-disk cache of pretrained embeddings, so that each distinct string is embedded once.

Strings are stored only as hashes. The cache is optional: if it is unavailable, the vectors are computed.
"""

import contextlib
import hashlib
import logging
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tabjepa.storage import get_user_cache_directory

DATABASE_FILE_NAME = "text-vectors.db"
LOCK_TIMEOUT_SECONDS = 60
# Vectors are stored after each batch of this many strings, so that an interruption loses little work.
BATCH_SIZE = 512

logger = logging.getLogger(__name__)


def embed_with_cache(
    model_version: str, strings: list[str], compute_vectors: Callable[[list[str]], np.ndarray]
) -> np.ndarray:
    """Return the float32 embeddings of `strings`, with shape [strings, width].

    Args:
        model_version: Identifies the model and its weights in the cache keys.
        strings: The strings to embed, which can repeat.
        compute_vectors: Embeds a batch of the strings that are not cached.
    """
    keys = {text: hashlib.sha256(f"{model_version}\0{text}".encode()).digest() for text in dict.fromkeys(strings)}
    vectors = _read_vectors(keys)
    # Batches of similar lengths need the least padding.
    uncached_strings = sorted(keys.keys() - vectors.keys(), key=lambda text: (len(text), text))
    for start in range(0, len(uncached_strings), BATCH_SIZE):
        batch = uncached_strings[start : start + BATCH_SIZE]
        vectors.update(zip(batch, compute_vectors(batch).astype(np.float32), strict=True))
        try:
            _write_vectors({keys[text]: vectors[text] for text in batch})
        except (OSError, sqlite3.Error) as error:
            if start == 0:
                logger.warning("Cannot cache text vectors in %s: %s", get_user_cache_directory(), error)
    return np.array([vectors[text] for text in strings])


def _read_vectors(keys: dict[str, bytes]) -> dict[str, np.ndarray]:
    """Return the cached vector of each string in `keys` that has one."""
    vectors = {}
    with contextlib.suppress(OSError, sqlite3.Error), _open_database() as database:
        for text, key in keys.items():
            row = database.execute("SELECT vector FROM vectors WHERE key = ?", [key]).fetchone()
            if row is not None:
                vectors[text] = np.frombuffer(row[0], np.float32)
    return vectors


def _write_vectors(vectors_by_key: dict[bytes, np.ndarray]) -> None:
    rows = [(key, vector.tobytes()) for key, vector in vectors_by_key.items()]
    with _open_database() as database:
        database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)


@contextlib.contextmanager
def _open_database() -> Iterator[sqlite3.Connection]:
    """Yield a connection in a transaction, and close it afterwards."""
    directory = Path(get_user_cache_directory().path)
    directory.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(directory / DATABASE_FILE_NAME, timeout=LOCK_TIMEOUT_SECONDS)
    with contextlib.closing(database), database:
        database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
        yield database
