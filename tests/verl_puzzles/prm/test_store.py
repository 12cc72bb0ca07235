import pytest

from data_builders.errors import UserError
from data_builders.files import write_json
from tests.verl_puzzles.prm.samples import make_rollouts, write_rollouts
from verl_puzzles.prm.store import RolloutDirectory, append_line


def test_a_line_truncated_by_sigkill_is_the_only_loss(tmp_path):
    directory = write_rollouts(tmp_path, [make_rollouts(0), make_rollouts(1)], "model")
    (shard,) = directory.list_shards()
    shard.write_bytes(shard.read_bytes()[:-20])
    assert directory.read() == [make_rollouts(0)]
    append_line(directory.get_next_shard_path(), make_rollouts(1))
    assert directory.read() == [make_rollouts(0), make_rollouts(1)]


def test_other_settings_other_files_and_a_second_writer_are_rejected(tmp_path):
    directory = write_rollouts(tmp_path / "rollouts", [make_rollouts(0)], "model")
    with pytest.raises(UserError, match=r"stride \(1 against 2\)"):
        directory.write_header({"settings": directory.read_header()["settings"] | {"stride": 2}})
    with pytest.raises(UserError, match="contains files but no rollouts"):
        RolloutDirectory(tmp_path).write_header({"settings": {}})
    with directory.acquire_lock(), pytest.raises(UserError, match="Another command"), directory.acquire_lock():
        pass


def test_changed_settings_need_overwrite_and_equal_ones_resume(tmp_path):
    directory = write_rollouts(tmp_path, [make_rollouts(0), make_rollouts(1)], "model", model_identity="commit-1")
    header = directory.read_header()
    changed = header | {"settings": header["settings"] | {"model_identity": "commit-2"}}
    with pytest.raises(UserError, match=r"model_identity .*--overwrite"):
        directory.write_header(changed)
    with pytest.raises(UserError, match="--limit excludes 1 of its 2"):
        directory.write_header(header, ids={"problem-0"})
    directory.write_header(header, ids={"problem-0", "problem-1", "problem-2"}, overwrite=True)
    assert len(directory.read()) == 2
    write_json(directory.verdicts_file, {"format_version": 1, "verdicts": {}})
    directory.write_header(changed, overwrite=True)
    assert (directory.read(), directory.verdicts_file.exists()) == ([], False)


def test_a_users_own_header_file_is_kept(tmp_path):
    (tmp_path / "rollouts.json").write_text("[1]")
    with pytest.raises(UserError, match="not written by"):
        RolloutDirectory(tmp_path).write_header({"settings": {}})
    assert (tmp_path / "rollouts.json").read_text() == "[1]"


def test_verdicts_add_successes_each_time_the_shards_are_read(tmp_path):
    undecided = make_rollouts(0)
    undecided.attempts[1].undecided = "seven"
    undecided.attempts[0].prefixes[0].undecided = ["seven", "seven", "eight", "not judged"]
    directory = write_rollouts(tmp_path, [undecided], "model")
    write_json(
        directory.verdicts_file, {"format_version": 1, "verdicts": {undecided.id: {"seven": True, "eight": False}}}
    )
    for _ in range(2):
        (judged,) = directory.read()
        assert (judged.attempts[0].prefixes[0].successes, judged.attempts[1].correct) == (2, True)
        assert judged.list_undecided() == ["not judged"]
    assert directory.read(judged=False) == [undecided]
