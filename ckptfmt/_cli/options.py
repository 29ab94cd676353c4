"""What the commands share: options, and the handling of errors."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import click

from ckptfmt._cli import terminal
from ckptfmt._files.text_outputs import check_not_a_checkpoint
from ckptfmt._model.errors import CheckpointError, UsageError
from ckptfmt._storage.files import is_url, name_of, path_of
from ckptfmt._storage.sizes import in_bytes
from ckptfmt._storage.source import accessing
from ckptfmt._storage.stores import store_for
from ckptfmt._storage.stores.exclusive import creating, taken

F = TypeVar("F", bound=Callable[..., Any])

FAILED, WRONG_USAGE = 1, 2


class Commands(click.Group):
    """A group of commands whose errors of usage, which quote the arguments, are safe to show."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Without arguments, the error is the help, whose lines must stay.
        with _usage_errors_made_safe() if args else nullcontext():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _usage_errors_made_safe():
            return super().invoke(ctx)


@contextmanager
def _usage_errors_made_safe() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        raise click.UsageError(terminal.safe(error.format_message()), error.ctx) from None


def flag(name: str, help: str) -> Callable[[F], F]:
    return click.option(name, is_flag=True, help=help)


def choice(name: str, choices: list[str], help: str) -> Callable[[F], F]:
    """Return an option whose default is the first of its choices."""
    kind = click.Choice(choices, case_sensitive=False)
    return click.option(name, type=kind, default=choices[0], show_default=True, help=help)


def _size(text: str) -> int | None:
    try:
        return in_bytes(text)
    except ValueError as error:  # Older releases of click would drop its message.
        raise click.BadParameter(str(error)) from None


max_shard_size = click.option(
    "--max-shard-size", type=_size, metavar="SIZE", help="Write a folder of shards."
)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Return one decorator that adds several options, in this order."""

    def add_all(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add_all


source_format = click.option(
    "--from",
    "source_format",
    metavar="FORMAT",
    help="The input's format; by default, its content tells.",
)


def _assumptions(_context: Any, _option: Any, given: tuple[str, ...]) -> dict[str, str]:
    assumed = {}
    for text in given:
        key, equals_sign, value = text.partition("=")
        if not equals_sign:
            raise click.BadParameter(f"{text!r} is not KEY=VALUE")
        assumed[key.strip()] = value
    return assumed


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
adapter = click.option("--adapter", metavar="PATH", help="Merge this LoRA into the source.")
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
    """Return the settings that the user typed, without those that have their defaults."""
    context = click.get_current_context()
    return {
        name: value
        for name, value in settings.items()
        if context.get_parameter_source(name) != click.core.ParameterSource.DEFAULT
    }


def check_free(path: str, force: bool) -> None:
    """Refuse an output that exists, unless it is forced, an empty folder, or a pipe or the like."""
    if force:
        return
    path, name = path_of(path) or "", name_of(path)
    click.get_current_context().with_resource(creating(path))
    with accessing(name):
        store = store_for(path)
        info = store.stat(path)
        if info is None or (info.is_folder and not store.list(path)):
            return
    if info.is_folder or is_url(path) or os.path.isfile(path):
        raise taken(path)


def check_free_for_text(path: str, force: bool, what: str) -> None:
    """Refuse as `check_free` does, and refuse to replace a checkpoint even if forced."""
    check_not_a_checkpoint(path, what)
    check_free(path, force)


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
            terminal.tell_error(error)
            sys.exit(WRONG_USAGE if isinstance(error, UsageError) else FAILED)

    return click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")(run)
