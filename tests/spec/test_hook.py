"""The pre-commit hook checks a committed folder once, by its manifest."""

import re

import pytest
from click.testing import CliRunner

from ckptfmt._cli.commands import cli
from spec import generate

HOOK = (generate.FOLDER.parent / ".pre-commit-hooks.yaml").read_text()
FILES, EXCLUDE = (re.search(rf"(?m)^  {key}: (.*)", HOOK)[1] for key in ("files", "exclude"))


def is_chosen(path):
    return bool(re.search(FILES, path) and not re.search(EXCLUDE, path))


def test_which_files_it_is_given():
    chosen = ["a.ckptfmt", "ckptfmt.json", "run/ckptfmt.json", "shard-1.ckptfmt", "a/b.pt"]
    others = ["config.json", "my-ckptfmt.json", f"shard-00001-002-{'a' * 16}.ckptfmt"]
    assert list(filter(is_chosen, chosen + others)) == chosen


@pytest.mark.parametrize(
    ("name", "status"), [("valid/folder-training", 0), ("invalid/data-checksum.shard", 1)]
)
def test_a_folder_is_validated_by_its_manifest(name, status, monkeypatch):
    monkeypatch.chdir(folder := generate.FOLDER / "conformance" / name)
    given = [path.name for path in folder.iterdir() if is_chosen(path.name)]
    assert given == ["ckptfmt.json"]
    assert CliRunner().invoke(cli, ["validate", *given]).exit_code == status
