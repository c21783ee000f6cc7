"""Embedders with a pretrained model. A fitted one stores only the model's version, so that its pickle is small."""

import os
import re
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tabjepa.errors import InputError
from tabjepa.extras import require_extra
from tabjepa.text.embedders import Embedder
from tabjepa.text.vector_cache import embed_with_cache

HUB_REPOSITORY_PATTERN = r"\w[\w.-]*(/\w[\w.-]*)?"
# A local path, or the name of a repository on the Hugging Face Hub.
ModelAddress = str | os.PathLike[str]


class PretrainedEmbedder(Embedder):
    """An embedder that learns nothing from the training rows, and caches its vectors on disk."""

    model: ModelAddress

    def validate_model(self) -> None:
        """Raise an `InputError` if `model` is neither an existing path nor a valid repository name."""
        address = os.fspath(self.model)
        is_repository_name = re.fullmatch(HUB_REPOSITORY_PATTERN, address) and not address.endswith(".bin")
        if not Path(address).exists() and not is_repository_name:
            raise InputError(f"the text model {address!r} is neither an existing path nor a Hugging Face repository")

    def get_version(self) -> str:
        """Return the repository name, or the paths, sizes and modification times of a local model's files."""
        path = Path(self.model)
        files = sorted(file for file in (path, *path.rglob("*")) if file.is_file())
        file_versions = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        # Benchmark directories and the vector cache store this string, so its format must not change.
        return repr([type(self).__name__, file_versions or os.fspath(self.model)])

    def _fit_column(self, strings: list[str]) -> str:
        return self.get_version()

    def _embed_strings(self, model: str, strings: list[str]) -> np.ndarray:
        return embed_with_cache(model, strings, partial(self._compute_vectors, model))

    def _compute_vectors(self, version: str, strings: list[str]) -> np.ndarray:
        """Return the vectors [strings, width], loading the model unless this `version` of it is in memory."""
        raise NotImplementedError


class FastTextEmbedder(PretrainedEmbedder):
    """Embed text as fastText sentence vectors.

    Args:
        model: The path of a .bin file, or a Hugging Face repository with a model.bin. The default has several GB.

    Examples:
        >>> vectors = FastTextEmbedder("cc.en.300.bin").fit_transform(["dry red", "sweet white"])  # doctest: +SKIP
    """

    def __init__(self, model: ModelAddress = "facebook/fasttext-en-vectors") -> None:
        self.model = model

    def validate_model(self) -> None:
        """Raise an `InputError` if fastText is not installed or `model` is invalid."""
        require_extra("fasttext", "the fasttext embedder")
        super().validate_model()

    def _compute_vectors(self, version: str, strings: list[str]) -> np.ndarray:
        model = _load_fasttext_model(os.fspath(self.model), version)
        return np.array([model.get_sentence_vector(text) for text in strings])


class SentenceEmbedder(PretrainedEmbedder):
    """Embed text as the unit-length vectors of a sentence-transformers model.

    Args:
        model: A Hugging Face repository, or the path of a model directory.

    Examples:
        >>> SentenceEmbedder().fit_transform(["dry red", "sweet white"]).shape
        (2, 384)
    """

    def __init__(self, model: ModelAddress = "sentence-transformers/all-MiniLM-L6-v2") -> None:
        self.model = model

    def validate_model(self) -> None:
        """Raise an `InputError` if sentence-transformers is not installed or `model` is invalid."""
        require_extra("sentence_transformers", "the bert embedder")
        super().validate_model()

    def _compute_vectors(self, version: str, strings: list[str]) -> np.ndarray:
        model = _load_sentence_model(os.fspath(self.model), version)
        return model.encode(strings, normalize_embeddings=True, show_progress_bar=False)


@lru_cache(maxsize=1)
def _load_fasttext_model(address: str, version: str) -> Any:
    """Load a fastText model. `version` is only a cache key, so that a modified file is loaded again."""
    import fasttext
    from huggingface_hub import hf_hub_download

    try:
        return fasttext.load_model(address if Path(address).exists() else hf_hub_download(address, "model.bin"))
    except Exception as error:  # The Hub client and fastText raise many exception types.
        raise _make_load_error(address, error) from None


@lru_cache(maxsize=1)
def _load_sentence_model(address: str, version: str) -> Any:
    """Load a sentence-transformers model. `version` is only a cache key, so that modified files are loaded again."""
    from sentence_transformers import SentenceTransformer

    try:
        return SentenceTransformer(address)
    except Exception as error:  # The Hub client and transformers raise many exception types.
        raise _make_load_error(address, error) from None


def _make_load_error(address: str, error: Exception) -> InputError:
    cause = " ".join(str(error).split())
    return InputError(f"cannot load the text model {address}: {cause:.300}")
