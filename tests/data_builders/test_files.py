import pytest

from data_builders.errors import UserError
from data_builders.files import lock_directory


def test_a_locked_directory_is_refused_until_it_is_released_and_keeps_no_lock_file(tmp_path):
    with lock_directory(tmp_path, "busy"), pytest.raises(UserError, match="busy"), lock_directory(tmp_path, "busy"):
        pass
    with lock_directory(tmp_path, "busy"):
        pass
    assert list(tmp_path.iterdir()) == []


def test_a_directory_below_a_broken_link_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "missing")
    with pytest.raises(UserError, match="Cannot create"), lock_directory(tmp_path / "link/out"):
        pass
