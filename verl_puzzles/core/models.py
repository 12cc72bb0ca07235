"""Resolving a model's name to its files, config, tokenizer and identity, without loading its weights."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from data_builders.errors import UserError
from data_builders.files import hash_file

METADATA_PATTERNS = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
OTHER_FORMAT_PATTERNS = ["onnx/*", "runs/*", "original/*"]
BLOCK_BYTES, BLOCK_COUNT = 1 << 16, 256
MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.json", "*.jinja")
TOKENIZER_FILES = ("*.model", "*.tiktoken", "vocab.*", "merges.txt", "*tokens*.json", "chat_template.json")


@dataclass(frozen=True)
class BaseModel:
    name: str  # a hub name or a directory
    directory: Path
    identity: str  # a hub model's commit, or a fingerprint of a local directory
    config: Any

    @classmethod
    def fetch(cls, name: str) -> "BaseModel":
        """Return the model `name`, downloading only its config and tokenizer files. Raises UserError on failure."""
        from transformers import AutoConfig

        with _translate_errors(name):
            directory = Path(name) if Path(name).is_dir() else _download_files(name, METADATA_PATTERNS)
            config = AutoConfig.from_pretrained(directory)
        return cls(name, directory, compute_model_fingerprint(name) or directory.name, config)

    @cached_property
    def tokenizer(self) -> Any:
        """Loaded on first use, because that is slow. Raises UserError on failure."""
        from transformers import AutoTokenizer

        with _translate_errors(self.name):
            return AutoTokenizer.from_pretrained(self.directory)

    def download_weights(self) -> Path:
        """Download the weights of the commit that was fetched, if they are missing. Return their directory."""
        if not Path(self.name).is_dir():
            with _translate_errors(self.name):
                _download_files(self.name, ["*.safetensors"], revision=self.identity)
        if not any(self.directory.glob("*.safetensors")):
            raise UserError(f"The model {self.name} has no .safetensors weights, which vLLM is set to read.")
        return self.directory

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def context_length(self) -> int | None:
        return getattr(self.text_config, "max_position_embeddings", None)

    @property
    def has_linear_attention(self) -> bool:
        return "linear_attention" in (getattr(self.text_config, "layer_types", None) or ())


def _download_files(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=OTHER_FORMAT_PATTERNS)
    )


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load the model {name}: {cause} Give a hub name or a directory.") from error


def compute_model_fingerprint(model: str) -> str | None:
    """Return a hash of evenly spaced blocks of the files in the directory `model`, or None for a hub name."""
    directory = Path(model)
    if not directory.is_dir():
        return None
    digest = hashlib.sha256()
    for path in sorted(path for pattern in MODEL_FILES for path in directory.glob(pattern)):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(BLOCK_BYTES, size // BLOCK_COUNT)):
                file.seek(offset)
                digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()


def hash_model(model: str) -> str | None:
    """Return a hash of every byte of the files in the directory `model`, or None for a hub name."""
    directory = Path(model)
    if not directory.is_dir():
        return None
    files = sorted({path for pattern in MODEL_FILES + TOKENIZER_FILES for path in directory.glob(pattern)})
    with ThreadPoolExecutor() as pool:
        hashes = [f"{file.name} {sha256}" for file, sha256 in zip(files, pool.map(hash_file, files), strict=True)]
    return hashlib.sha256("\n".join(hashes).encode()).hexdigest()


def resolve_hub_revision(model: str) -> str | None:
    """Return the commit that the hub name `model` resolves to now, or None if it cannot be resolved."""
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, "config.json")).parent.name
    except (ImportError, OSError, ValueError):
        return None
