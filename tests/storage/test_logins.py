"""No part of a URL's login or signature is ever shown."""

import pathlib
import traceback

import pytest
from fsspec.implementations.memory import MemoryFileSystem

import ckptfmt
from ckptfmt._storage.files import name_of
from ckptfmt._storage.logins import without_logins
from tests.s3 import confined_to
from tests.storage.servers import answering

LOGINS = ["HUSH", "HUSH:", ":HUSH", "HUSH1:HUSH2", "me:HUSH1@HUSH2", "HUSH1:HUSH2%2FHUSH3"]
# A client takes these for no login at all, but the user meant one.
MALFORMED_LOGINS = ["HUSH1:HUSH2/HUSH3", "me:HUSH1?HUSH2", "me:HUSH1#HUSH2", "me:HUSH1 HUSH2"]


def all_texts(error):
    """What a traceback or a logger could print of an error, without the lines of source."""
    texts = []
    while error is not None:
        texts += [*traceback.format_exception_only(error), repr(error)]
        error = error.__cause__ or error.__context__
    return "".join(texts).upper()


@pytest.mark.parametrize("login", LOGINS + MALFORMED_LOGINS)
def test_a_name_has_no_login(login):
    assert name_of(f"ftp://{login}@host:21/a.pt?sig=HUSH@x") == "ftp://host:21/a.pt"
    chain = f"zip://a.pt::simplecache::https://{login}@host/a.zip?sig=HUSH"
    assert name_of(chain) == "zip://a.pt::simplecache::https://host/a.zip"
    assert name_of(pathlib.Path(f"https://{login}@host/a.pt")) == "https:/host/a.pt"


@pytest.mark.parametrize(
    "name",
    [
        "hf://org/model@main/a.pt",
        "hf://gpt2@main/a.pt",
        "abfs://container@account.dfs.core.windows.net/a.pt",
        "http://[::1]:80/a@2.pt",
        "s3://bucket/step:1/a@2.pt",
        "runs/a:b@c?.pt",
    ],
)
def test_what_is_no_login_stays(name):
    assert name_of(name) == name


def test_every_url_in_a_text_is_cleaned():
    text = "from 'https://HUSH@a/x?s=HUSH' to s3://k:HUSH/HUSH@b/y, by (http://c/z?HUSH)."
    assert without_logins(text) == "from 'https://a/x' to s3://b/y, by (http://c/z)."


@pytest.mark.parametrize("login", LOGINS + MALFORMED_LOGINS)
def test_a_librarys_error_is_cleaned_of_each_part(monkeypatch, login):
    def fail(self, path):
        user, _, password = login.partition(":")
        cause = ValueError(f"the token is {password}")
        raise RuntimeError(f"{user.lower()!r} may not use {password!r} at {path}") from cause

    monkeypatch.setattr(MemoryFileSystem, "info", fail)
    with pytest.raises(ckptfmt.StorageError, match="may not use") as caught:
        ckptfmt.load(f"memory://{login}@host/a?signature=HUSH456")
    assert "HUSH" not in all_texts(caught.value)


def test_the_signature_of_a_redirect_is_not_shown():
    with (
        answering(lambda request: (302, {"Location": "/again?sig=HUSH"}, b"")) as port,
        pytest.raises(ckptfmt.StorageError, match="TooManyRedirects") as caught,
    ):
        ckptfmt.load(f"http://127.0.0.1:{port}/a.pt")
    assert "HUSH" not in all_texts(caught.value)


@pytest.mark.parametrize("login", ["HUSH", "me:HUSH1@HUSH2"])
@pytest.mark.parametrize("form", ["http://{}@{}/a.pt?sig=HUSH456", "s3://{}@b/a.pt"])
@pytest.mark.parametrize("status", [200, 403])
def test_no_command_shows_a_login(run, tmp_path, login, form, status):
    ckptfmt.save(ckptfmt.Checkpoint(weights={"w": [1.0]}), local := tmp_path / "a.pt")
    data, report = local.read_bytes(), tmp_path / "report.xml"
    with answering(lambda request: (status, {}, data)) as port, confined_to(port):
        url = form.format(login, f"127.0.0.1:{port}")
        exit_status = 0 if status == 200 and url.startswith("http") else 1
        for command in (
            ["inspect", url, "--json"],
            ["validate", url, "--json", "--junit", report],
            ["convert", url, tmp_path / "b.pt", "--json"],
            ["reset", local, url, "-o", tmp_path / "c.pt"],
        ):
            assert "HUSH" not in run(*command, status=exit_status).output.upper()
        assert "HUSH" not in run("convert", local, url, "--force", status=1).output.upper()
    assert "HUSH" not in report.read_text().upper()
