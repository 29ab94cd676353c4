"""A folder is replaced whole, or not at all."""

import itertools
import multiprocessing
import os
import stat
from functools import partial

import pytest

from ckptfmt import InvalidFileError, RefusedError, StorageError
from ckptfmt._storage import kernel
from ckptfmt._storage.output import WriteOptions, writing
from ckptfmt._storage.source import Source

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["ckptfmt"])

OLD = {"a": b"old", "sub/stale": b"old"}
NEW = {"a": b"new", "other/b": b"new"}


def write(target, files, then=lambda: None, keeps=None, **options):
    with writing(target, WriteOptions(**options)) as output:
        output.as_folder(lambda name: name in OLD, keeps)
        for name, data in files.items() if isinstance(files, dict) else files:
            with output.member(name) as member:
                member.main_file().write_at(0, data)
        then()


def contents(folder):
    assert os.listdir(folder.parent) == [folder.name]
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(params=["exchanged", "renamed"])
def old(request, tmp_path, monkeypatch):
    if request.param == "renamed":
        monkeypatch.setattr(kernel, "exchange", lambda first, second: False)
    write(tmp_path / "out", OLD)
    return tmp_path / "out"


def fail():
    raise OSError("the disk is full")


def test_the_old_folder_goes_and_its_permissions_stay(old):
    old.chmod(0o700)
    write(old, NEW)
    assert contents(old) == NEW
    assert stat.S_IMODE(old.stat().st_mode) == 0o700


def test_a_failed_write_leaves_the_old_folder(old):
    with pytest.raises(StorageError, match="full"):
        write(old, NEW, fail)
    assert contents(old) == OLD


def test_a_failed_rename_puts_the_old_folder_back(tmp_path, monkeypatch):
    write(target := tmp_path / "out", OLD)
    rename = os.replace

    def unless_new(source, destination):
        is_new = destination == str(target / "a") and "/new/" in source
        fail() if is_new else rename(source, destination)

    monkeypatch.setattr(kernel, "exchange", lambda first, second: False)
    monkeypatch.setattr(os, "replace", unless_new)
    with pytest.raises(StorageError, match="full"):
        write(target, NEW)
    assert contents(target) == OLD


def test_a_dry_run_changes_nothing(old):
    write(old, NEW, dry_run=True)
    assert contents(old) == OLD


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("is_link", [False, True])
def test_what_is_not_the_old_checkpoints_is_not_deleted(old, is_link, dry_run):
    if is_link:
        (old / "notes").symlink_to("sub")
    else:
        (old / "notes").touch()
    with pytest.raises(RefusedError, match="delete 'notes'"):
        write(old, NEW, dry_run=dry_run)
    (old / "notes").unlink()
    assert contents(old) == OLD


def test_a_file_is_not_replaced_by_a_folder(tmp_path):
    (tmp_path / "out").write_text("notes")
    with pytest.raises(StorageError, match="this is a file"):
        write(tmp_path / "out", NEW)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["notes"]


@pytest.mark.parametrize("names", [["../a"], ["/a"], ["a//b"], [""], ["a", "a"]])
def test_a_member_needs_a_name_of_its_own_inside_the_folder(old, names):
    with pytest.raises(InvalidFileError):
        write(old, [(name, b"new") for name in names])
    assert contents(old) == OLD


OTHERS = {"README": b"other", "sub/notes": b"other", "best/a": b"other"}


def add_others(folder):
    for name, data in OTHERS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def test_other_files_stay_where_the_format_allows_it(old):
    add_others(old)
    write(old, NEW, keeps=lambda name: True)
    assert contents(old) == NEW | OTHERS


@pytest.mark.parametrize("below", ["", "sub"])
def test_the_current_folder_stays_itself(old, monkeypatch, below):
    monkeypatch.chdir(old / below)
    write(".." if below else ".", NEW)
    assert contents(old) == NEW
    assert os.path.samefile(".", old / below)


def test_a_mount_point_is_written_from_within(old, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path == str(old))
    before, beside = old.stat(), []
    write(old, NEW, lambda: beside.extend(os.listdir(old.parent)))
    assert (contents(old), beside) == (NEW, [old.name])
    assert os.path.samestat(old.stat(), before)


@pytest.mark.parametrize("source", ["a", "sub/stale", "sub"])
@pytest.mark.parametrize("dry_run", [False, True])
def test_the_source_is_neither_deleted_nor_replaced(old, source, dry_run):
    with pytest.raises(RefusedError, match=f"delete the source, '{source}'"):
        write(old, NEW, sources=(str(old / source),), dry_run=dry_run)
    assert contents(old) == OLD


def test_a_folder_may_be_its_own_source(old):
    write(old, NEW, sources=(str(old),))
    assert contents(old) == NEW


def test_nothing_is_written_through_a_link_to_a_folder(old):
    (old / "other").symlink_to("sub")
    with pytest.raises(RefusedError, match="delete 'other'"):
        write(old, NEW, keeps=lambda name: True)
    assert contents(old) == OLD


def test_one_changed_file_among_others_takes_one_rename(old, monkeypatch):
    add_others(old)
    renamed, replace = [], os.replace

    def start_watching():
        monkeypatch.setattr(os, "replace", lambda *paths: (renamed.append(paths), replace(*paths)))

    write(old, OLD | {"a": b"new"}, start_watching, keeps=lambda name: True)
    assert (contents(old), len(renamed)) == (OLD | OTHERS | {"a": b"new"}, 1)


def write_until_rename(folder, count, stop):
    """Replace a folder that has other files in it, and call `stop` at one of the renames."""
    renames, replace = itertools.count(1), os.replace

    def counted(*paths):
        if next(renames) == count:
            stop()
        replace(*paths)

    with pytest.MonkeyPatch.context() as patch:
        write(folder, NEW, lambda: patch.setattr(os, "replace", counted), keeps=lambda name: True)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("stop", [fail, interrupt])
def test_moves_that_fail_part_way_are_taken_back(tmp_path, stop):
    write(folder := tmp_path / "out", OLD)
    add_others(folder)
    for count in itertools.count(1):
        try:
            write_until_rename(folder, count, stop)
            break
        except (StorageError, KeyboardInterrupt):
            assert contents(folder) == OLD | OTHERS
    assert (contents(folder), count) == (NEW | OTHERS, 7)


@pytest.mark.parametrize("count", range(2, 7))
def test_a_kill_among_the_moves_is_never_read_and_the_next_save_mends_it(tmp_path, count):
    write(folder := tmp_path / "out", OLD)
    add_others(folder)
    arguments = (folder, count, partial(os._exit, 9))
    saver = processes.Process(target=write_until_rename, args=arguments)
    saver.start()
    saver.join()
    with pytest.raises(StorageError, match="was killed while it did"):
        Source(folder)
    with pytest.raises(StorageError, match="full"):
        write(folder, {"a": b"newest"}, fail)
    assert contents(folder) == NEW | OTHERS
