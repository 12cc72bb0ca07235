"""The `manifest.json` of a dataset directory: reading it, and merging it with an earlier build's."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from data_builders.errors import UserError
from data_builders.files import hash_file, read_versioned_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
CARD = "README.md"
# Replaces the manifest while files move in, so that a build killed at that point keeps the earlier splits' entries.
UNFINISHED_MANIFEST = ".unfinished.json"

Manifest = Mapping[str, Any]


class _About(TypedDict):
    title: str
    description: str
    files: list[str]


class _File(TypedDict):
    sha256: str


class _Split(_File):
    file: str
    rows: int
    data_sources: list[str]
    schema: str
    options: dict[str, Any]


class _VerlSettings(TypedDict):
    train_files: list[str]
    val_files: list[str]
    max_prompt_length: int
    raw_text: bool


class _ManifestSchema(TypedDict):
    """What a later build reads from a manifest."""

    about: list[_About]
    splits: dict[str, _Split]
    other_files: dict[str, _File]
    verl: _VerlSettings


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the validated manifest of `directory`."""
    return _read_manifest_file(directory / MANIFEST)


def find_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the manifest of the latest build in `directory`, finished or not; None if there is none."""
    paths = (directory / name for name in (MANIFEST, UNFINISHED_MANIFEST))
    return next((_read_manifest_file(path) for path in paths if path.exists()), None)


def get_entries(manifest: Manifest) -> dict[str, dict[str, Any]]:
    """Return the entry of each file in `manifest`, by its relative path."""
    return {split["file"]: split for split in manifest["splits"].values()} | dict(manifest["other_files"])


def find_intact_entry(manifest: Manifest | None, directory: Path, file: str) -> dict[str, Any] | None:
    """Return the entry of `file` in `manifest`, if the file in `directory` still has the recorded SHA-256."""
    if manifest is None or not (directory / file).is_file():
        return None
    entry = get_entries(manifest).get(file)
    return entry if entry and entry["sha256"] == hash_file(directory / file) else None


def has_options(entry: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    """Return whether a split's `entry` records `options`. The entries of other files always match."""
    return "options" not in entry or bool(entry["options"] == json.loads(json.dumps(options)))


def merge_manifests(manifest: Manifest, earlier: Manifest, out: Path, overlapping: Collection[str]) -> dict[str, Any]:
    """`manifest`, plus the intact files of `earlier` that it does not list.

    `overlapping` names earlier files that leak into the new ones; the card's overrides never pair the two.
    """
    replaced = get_entries(manifest)

    def is_kept(file: str) -> bool:
        return file not in replaced and find_intact_entry(earlier, out, file) is not None

    splits = {name: split for name, split in earlier["splits"].items() if is_kept(split["file"])}
    for name in splits.keys() & manifest["splits"].keys():
        raise UserError(f"{out} already has a split named {name}, in {splits[name]['file']}. Give another --out.")
    other_files = {file: entry for file, entry in earlier["other_files"].items() if is_kept(file)}
    kept_files = {split["file"] for split in splits.values()}
    # An earlier build's description, which may credit a source, stays for as long as one of its splits does.
    about = [part | {"files": [file for file in part["files"] if file in kept_files]} for part in earlier["about"]]
    verl = dict(manifest["verl"])
    if splits and earlier["verl"]["raw_text"] == verl["raw_text"]:
        # After importing train.csv and then test.csv, the card should name both.
        disjoint_files = kept_files.difference(overlapping)
        for role in ("train_files", "val_files"):
            verl[role] = verl[role] or [file for file in earlier["verl"][role] if file in disjoint_files]
        verl["max_prompt_length"] = max(verl["max_prompt_length"], earlier["verl"]["max_prompt_length"])
    return {
        **manifest,
        "about": [part for part in about if part["files"]] + manifest["about"],
        "splits": splits | manifest["splits"],
        "other_files": other_files | manifest["other_files"],
        "verl": verl,
    }


def _read_manifest_file(path: Path) -> dict[str, Any]:
    manifest = read_versioned_json(path, FORMAT_VERSION)
    try:
        msgspec.convert(manifest, _ManifestSchema)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is damaged or is not a dataset's manifest: {error}. Give another --out.") from error
    return manifest
