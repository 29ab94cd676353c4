"""The conformance files of version 1 are final."""

from hashlib import sha256
from pathlib import Path

FILES = Path(__file__).parents[2] / "spec/conformance"

# No tool writes this, so that generating the files anew cannot make the test pass.
VERSION_1 = "8565904cf65b5c7f5fc553db4f7dc6439579a5357e6ac6c62d8878f3d10e1039"

WHY = """\
The conformance files of format version 1 have changed; `git status spec/conformance` shows which.
They stand for checkpoints that people already have, and other readers are tested against them.
Restore them, and undo the change to the writer or the cases. Storing something differently takes
a feature or a new version (spec/README.md, section 9), with files of its own in another folder."""


def test_the_files_of_version_1_keep_their_bytes():
    paths = [FILES / "index.json", *FILES.glob("valid/**/*"), *FILES.glob("invalid/**/*")]
    lines = sorted(
        f"{path.relative_to(FILES).as_posix()} {sha256(path.read_bytes()).hexdigest()}\n"
        for path in paths
        if path.is_file()
    )
    assert sha256("".join(lines).encode()).hexdigest() == VERSION_1, WHY
