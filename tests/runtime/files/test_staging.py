import errno
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from s1rt.runtime.errors import BundleError
from s1rt.runtime.files import staging
from s1rt.runtime.files.paths import write_atomically
from s1rt.runtime.files.staging import carry_over, clone_or_copy, require_disk, staged_folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def target(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/old").write_text("old")
    return tmp_path / "out"


@pytest.mark.parametrize("can_exchange", [True, False])
def test_the_target_changes_only_at_the_end_and_as_a_whole(target, can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    with staged_folder(target) as folder:
        (folder / "new").write_text("new")
        assert contents(target) == {"old": "old"}
    assert contents(target.parent) == {"out/new": "new"}


def test_of_two_writers_that_do_not_replace_the_first_to_finish_stays(tmp_path):
    with staged_folder(tmp_path / "entry", replace=False) as slow:
        (slow / "slow").touch()
        with staged_folder(tmp_path / "entry", replace=False) as quick:
            (quick / "quick").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["entry", "quick"]


def test_a_new_target_gets_its_parents_and_ordinary_permissions(tmp_path):
    with staged_folder(tmp_path / "a/b"):
        assert not (tmp_path / "a/b").exists()
    assert (tmp_path / "a/b").stat().st_mode == (tmp_path / "a").stat().st_mode


def test_a_link_to_the_target_stays_a_link(target):
    (link := target.with_name("link")).symlink_to(target)
    with staged_folder(link) as folder:
        (folder / "new").write_text("new")
    assert link.is_symlink() and contents(target) == {"new": "new"}


def test_an_interrupt_leaves_the_old_content_and_nothing_else(target):
    with pytest.raises(KeyboardInterrupt), staged_folder(target) as folder:
        (folder / "new").write_text("new")
        raise KeyboardInterrupt
    assert list(target.parent.iterdir()) == [target] and contents(target) == {"old": "old"}


def test_an_interrupt_between_two_renames_puts_the_old_content_back(target, monkeypatch):
    rename = Path.rename

    def interrupted(source, destination):
        if (source / "new").exists():
            raise KeyboardInterrupt
        return rename(source, destination)

    monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), staged_folder(target) as folder:
        (folder / "new").write_text("new")
    assert contents(target.parent) == {"out/old": "old"}


def test_the_next_run_clears_up_after_a_killed_one(target):
    script = (
        "import os, pathlib, sys; from s1rt.runtime.files.staging import staged_folder\n"
        "with staged_folder(pathlib.Path(sys.argv[1])) as folder:\n"
        "    (folder / 'part').write_text('part'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, target]).returncode == -signal.SIGKILL
    assert contents(target) == {"old": "old"} and "part" in contents(target.parent).values()
    with staged_folder(target):
        assert "part" not in contents(target.parent).values()


def test_a_run_leaves_a_live_ones_folder_alone(target):
    with staged_folder(target) as slow:
        (slow / "slow").write_text("slow")
        with staged_folder(target) as quick:
            (quick / "quick").write_text("quick")
    assert contents(target.parent) == {"out/slow": "slow"}


def test_a_file_system_without_locks_stages_all_the_same_and_clears_up_nothing(target, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.EBADF))
    with staged_folder(target) as slow:
        (slow / "slow").write_text("slow")
        with staged_folder(target):
            pass
    assert contents(target.parent) == {"out/slow": "slow"}


def test_a_place_that_cannot_be_written_is_named(target):
    with pytest.raises(BundleError, match=r"Cannot write to .*old.*Choose"), staged_folder(target / "old/in"):
        pass


def test_a_mount_point_is_refused_before_any_work(target, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path == target)
    with pytest.raises(BundleError, match=r"mount point.*inside it"), staged_folder(target):
        pytest.fail("the work began")


def test_a_disk_that_fills_up_is_named_and_costs_nothing(target):
    with pytest.raises(BundleError, match=r"No space left.*Free some space"), staged_folder(target):
        failing(errno.ENOSPC)()
    assert contents(target.parent) == {"out/old": "old"}


def test_a_file_is_replaced_whole_or_not_at_all(target, monkeypatch):
    write_atomically(target / "old", b"newer")
    monkeypatch.setattr(Path, "replace", failing(errno.EIO))
    with pytest.raises(OSError):
        write_atomically(target / "old", b"newest")
    assert contents(target) == {"old": "newer"}


def test_a_file_is_linked_only_on_its_way_out_and_only_if_it_has_no_other_name(target):
    clone_or_copy(target / "old", target / "a/cloned")
    carry_over(target / "old", target / "a/linked")
    carry_over(target / "old", target / "a/copied")
    assert [(target / "a" / name).stat().st_nlink for name in ("cloned", "copied")] == [1, 1]
    assert (target / "a/linked").samefile(target / "old")
    assert (target / "a/copied").read_text() == "old"


def test_free_space_is_checked_for_a_folder_that_is_still_to_come(tmp_path):
    require_disk(tmp_path / "a/b", 1, "Exporting")
    with pytest.raises(BundleError, match=r"Exporting needs 1000000000\.0 GB in .*a/b.*S1RT_CACHE"):
        require_disk(tmp_path / "a/b", 10**18, "Exporting")
