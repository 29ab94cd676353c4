"""A folder is replaced whole, or not at all."""

import os
import stat

import pytest

from ckptfmt import InvalidFileError, RefusedError, StorageError
from ckptfmt._storage import kernel
from ckptfmt._storage.output import WriteOptions, writing

OLD = {"a": b"old", "sub/stale": b"old"}
NEW = {"a": b"new", "other/b": b"new"}


def write(target, files, then=lambda: None, **options):
    with writing(target, WriteOptions(**options)) as output:
        output.as_folder(lambda name: name in OLD)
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
    (old / "mine").symlink_to("sub") if is_link else (old / "mine").touch()
    with pytest.raises(RefusedError, match="delete 'mine'"):
        write(old, NEW, dry_run=dry_run)
    (old / "mine").unlink()
    assert contents(old) == OLD


def test_a_file_is_not_replaced_by_a_folder(tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(StorageError, match="this is a file"):
        write(tmp_path / "out", NEW)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("names", [["../a"], ["/a"], ["a//b"], [""], ["a", "a"]])
def test_a_member_needs_a_name_of_its_own_inside_the_folder(old, names):
    with pytest.raises(InvalidFileError):
        write(old, [(name, b"new") for name in names])
    assert contents(old) == OLD
