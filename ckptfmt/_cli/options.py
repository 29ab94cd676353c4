"""What the commands share: options, and the handling of errors."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ckptfmt._cli import terminal
from ckptfmt._model.errors import CheckpointError, RefusedError, UsageError
from ckptfmt._storage.files import is_url, name_of, path_of
from ckptfmt._storage.sizes import in_bytes
from ckptfmt._storage.source import accessing
from ckptfmt._storage.stores import store_for

F = TypeVar("F", bound=Callable[..., Any])

FAILED, WRONG_USAGE = 1, 2


byte_size = in_bytes


def flag(name: str, help: str) -> Callable[[F], F]:
    return click.option(name, is_flag=True, help=help)


def choice(name: str, choices: list[str], help: str) -> Callable[[F], F]:
    kind = click.Choice(choices, case_sensitive=False)
    return click.option(name, type=kind, default=choices[0], show_default=True, help=help)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: functools.reduce(lambda f, option: option(f), options[::-1], command)


source_format = click.option(
    "--from",
    "source_format",
    metavar="FORMAT",
    help="The input's format; by default, its content tells.",
)


def _assumptions(_context: Any, _option: Any, given: tuple[str, ...]) -> dict[str, str]:
    if wrong := [text for text in given if "=" not in text]:
        raise click.BadParameter(f"{wrong[0]!r} is not KEY=VALUE")
    return {key.strip(): value for key, _, value in (text.partition("=") for text in given)}


reading = together(
    flag("--ignore-manifest", "Read a file that another tool edited as a plain one."),
    click.option(
        "--assume",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_assumptions,
        help="Supply what the file doesn't say, such as algorithm=sgd.",
    ),
)

force = flag("--force", "Replace the output if it exists.")

writing = together(
    flag("--trust-records", "Write pickled objects back into a torch file; loading it runs them."),
    flag("--no-fsync", "Don't wait until the output is on the disk."),
    force,
)

rules = click.option("--rules", metavar="FILE", help="Apply these rules to the source first.")
dry_run = flag("--dry-run", "Print the whole account, and write nothing.")

reset_policy = together(
    choice(
        "--optimizer",
        ["carry", "ignore", "fresh"],
        "Carry the source's optimizer state over, leave the target's alone, or start it afresh.",
    ),
    choice("--extra", ["error", "ignore"], "For a source's tensor that has no place."),
    choice("--missing", ["error", "keep"], "For a target's tensor that gets no value."),
    click.option("--map", multiple=True, metavar="OLD=NEW", help="Put the source's OLD into NEW."),
    rules,
)


def only_given(settings: dict[str, Any]) -> dict[str, Any]:
    source = click.get_current_context().get_parameter_source
    return {k: v for k, v in settings.items() if source(k) != click.core.ParameterSource.DEFAULT}


def check_free(path: str, force: bool) -> None:
    if force:
        return
    path, name = path_of(path) or "", name_of(path)
    with accessing(name):
        store = store_for(path)
        found = store.facts(path)
        if found is None or (found.is_folder and not store.listing(path)):
            return
    if found.is_folder or is_url(path) or os.path.isfile(path):
        raise RefusedError("it exists already; --force replaces it", path=name)


def reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--json`, and turn our errors into a message and an exit status."""

    @functools.wraps(command)
    def run(*, as_json: bool, **arguments: Any) -> None:
        try:
            command(as_json=as_json, **arguments)
        except CheckpointError as error:
            if as_json:
                report = getattr(error, "report", None)
                facts = {"path": error.path, "rule": error.rule, "tensor": error.tensor}
                account = report.to_dict() if report else {}
                terminal.show_json({**account, "error": {"message": error.message, **facts}})
            terminal.tell("error", [str(error)])
            sys.exit(WRONG_USAGE if isinstance(error, UsageError) else FAILED)

    return click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")(run)
