from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zlib import crc32

import pytest

from data_builders.dataset_directory import open_build, write_manifest
from data_builders.errors import UserError
from data_builders.files import hash_file
from data_builders.manifest import read_manifest
from data_builders.rows import count_rows
from tests.data_builders.tables import write_countdown_file


def build_split(out, name, count=1, before_manifest=lambda directory: None, overwrite=False):
    numbers = [1, 2, crc32(name.encode())]  # splits of different names are disjoint
    with open_build(out, overwrite=overwrite) as directory:
        write_countdown_file(directory / f"{name}.parquet", [(numbers, target) for target in range(count)])
        before_manifest(directory)
        write_manifest(
            directory,
            title=name,
            description=f"About {name}, {count} rows.",
            splits={name: f"{name}.parquet"},
            options={"count": count},
            train_split=name,
            validation_split=None,
        )


def read_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def raise_interrupt(*_):
    raise KeyboardInterrupt


def test_the_manifest_describes_every_file_and_rebuilds_equal(tmp_path):
    def add_stats(directory):
        assert not (directory.parent / "train.parquet").exists()
        (directory / "stats.json").write_text("{}")

    for out in (tmp_path / "a", tmp_path / "b"):
        build_split(out, "train", 3, add_stats)
    manifest = read_manifest(out)
    split = manifest["splits"]["train"]
    assert (split["rows"], split["sha256"]) == (3, hash_file(out / "train.parquet"))
    assert manifest["other_files"] == {"stats.json": {"sha256": hash_file(out / "stats.json")}}
    assert manifest["options"] == {"count": 3}
    assert "pyarrow" in manifest["versions"]
    assert read_contents(tmp_path / "a") == read_contents(tmp_path / "b")
    assert read_contents(out).keys() == {"train.parquet", "stats.json", "README.md", "manifest.json"}


def test_a_failed_build_changes_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        build_split(tmp_path / "new", "train", 1, raise_interrupt)
    assert not (tmp_path / "new").exists()

    build_split(tmp_path, "train")
    before = read_contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        build_split(tmp_path, "train", 2, raise_interrupt)
    assert read_contents(tmp_path) == before


@pytest.mark.parametrize("next_file", ["train.parquet", "README.md", "manifest.json"])
def test_a_build_interrupted_while_publishing_has_no_manifest_and_can_be_repeated(tmp_path, monkeypatch, next_file):
    build_split(tmp_path, "kept")
    replace = Path.replace
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", lambda a, b: raise_interrupt() if b == tmp_path / next_file else replace(a, b))
        build_split(tmp_path, "train")
    assert not (tmp_path / "manifest.json").exists()
    build_split(tmp_path, "train")
    assert {name: split["rows"] for name, split in read_manifest(tmp_path)["splits"].items()} == {"kept": 1, "train": 1}


@pytest.mark.parametrize("name", ["README.md", "train.parquet", "manifest.json"])
def test_a_users_file_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"format_version": 1}')
    before = read_contents(tmp_path)
    with pytest.raises(UserError, match=name):
        build_split(tmp_path, "train")
    assert read_contents(tmp_path) == before


def test_later_builds_keep_earlier_splits_and_drop_what_is_gone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for name in ("kept", "deleted", "rebuilt"):
        build_split(tmp_path, name)
    (tmp_path / "deleted.parquet").unlink()
    build_split(tmp_path, "rebuilt", 2, overwrite=True)
    splits = read_manifest(tmp_path)["splits"]
    assert {name: split["options"]["count"] for name, split in splits.items()} == {"kept": 1, "rebuilt": 2}
    card = (tmp_path / "README.md").read_text()
    assert [line for line in card.splitlines() if "About" in line] == ["About kept, 1 rows.", "About rebuilt, 2 rows."]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_damaged_manifest_is_refused(tmp_path):
    build_split(tmp_path, "train")
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"rows": 1', '"rows": null'))
    with pytest.raises(UserError, match="damaged"):
        build_split(tmp_path, "test")


def test_two_files_cannot_share_a_split_name(tmp_path):
    build_split(tmp_path, "my-test")
    with pytest.raises(UserError, match="already has a split named my_test"):
        build_split(tmp_path, "my_test")


def test_concurrent_builders_lose_nothing(tmp_path):
    out = tmp_path / "out"
    with ThreadPoolExecutor(8) as pool:
        failing = [pool.submit(build_split, out, "failing", 1, raise_interrupt) for _ in range(2)]
        list(pool.map(lambda count: build_split(out, f"split{count % 4}", count, overwrite=True), range(1, 9)))
    assert all(isinstance(future.exception(), KeyboardInterrupt) for future in failing)
    splits = read_manifest(out)["splits"]
    assert len(splits) == 4
    for split in splits.values():
        assert (split["rows"], split["sha256"]) == (count_rows(out / split["file"]), hash_file(out / split["file"]))
