"""The commands."""

import signal
import sys
from typing import Any

import click

import ckptfmt
from ckptfmt._cli import options, terminal, views
from ckptfmt._ops import io, registry
from ckptfmt._ops.inspect import summary


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(ckptfmt.__version__, prog_name="ckptfmt")
def cli() -> None:
    """Convert, inspect, validate and reset checkpoints, with no framework installed.

    Exit status: 0 done; 1 refused or invalid; 2 wrong usage.
    """


def main(**arguments: Any) -> None:
    # Unwinding, unlike dying, removes a half-written output.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    cli(**arguments)


@cli.command()
@click.argument("src")
@click.argument("dst")
@options.source_format
@click.option(
    "--to", "format", metavar="FORMAT", help="The output's format; by default, its suffix tells."
)
@options.flag("--weights-only", "For publishing: drop optimizers, counters, state and origin.")
@options.rules
@click.option("--dtype", help="Round the floating-point weights to this type, such as bf16.")
@options.dry_run
@options.flag("--allow-loss", "Write what the format can hold, instead of refusing.")
@click.option(
    "--max-shard-size", type=options.byte_size, metavar="SIZE", help="Write a folder of shards."
)
@options.reading
@options.writing
@options.reporting
def convert(
    src: str, dst: str, force: bool, no_fsync: bool, as_json: bool, **settings: Any
) -> None:
    """Copy the checkpoint SRC to DST, in another format."""
    options.check_free(dst, force or settings["dry_run"])
    with terminal.progress_bar("converting") as progress:
        report = ckptfmt.convert(src, dst, fsync=not no_fsync, progress=progress, **settings)
    terminal.tell("note", report.notes)
    terminal.show_json(report.to_dict()) if as_json else terminal.show(
        views.conversion(report, settings["dry_run"])
    )


@cli.command()
@click.argument("target")
@click.argument("source")
@click.option("-o", "--output", metavar="OUT", help="Where to write the result.")
@options.reset_policy
@options.dry_run
@options.reading
@options.writing
@options.reporting
def reset(
    target: str,
    source: str,
    output: str | None,
    dry_run: bool,
    force: bool,
    no_fsync: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Write TARGET, a graph or a checkpoint, with the values of SOURCE."""
    if dry_run:
        output = None
    elif output is None:
        raise click.UsageError("Missing option '-o' / '--output'.")
    else:
        options.check_free(output, force)
    with terminal.progress_bar("resetting") as progress:
        report = ckptfmt.reset(
            target, source, output, fsync=not no_fsync, progress=progress, **settings
        )
    terminal.tell("note", report.notes)
    terminal.tell("warning", report.warnings)
    terminal.show_json(report.to_dict()) if as_json else terminal.show(views.reset(report, output))


@cli.command()
@click.argument("target")
@click.argument("source")
@click.option("-o", "--output", required=True, metavar="RULES", help="Where to write the rules.")
@options.reading
@options.flag("--force", "Replace the output if it exists.")
@options.reporting
def match(
    target: str, source: str, output: str, force: bool, as_json: bool, **settings: Any
) -> None:
    """Work out the rules by which SOURCE becomes the weights of the graph TARGET.

    Give it the checkpoint that the graph was exported from, and it proves them.
    """
    options.check_free(output, force)
    report = ckptfmt.match(target, source, output, **settings)
    terminal.show_json(report.to_dict()) if as_json else terminal.show(
        views.matching(report, output)
    )
    sys.exit(options.FAILED if report.unbound else 0)


@cli.command()
@click.argument("path")
@options.flag("--fingerprint", "Read the weights, and print their SHA-256 fingerprint.")
@options.source_format
@options.reading
@options.reporting
def inspect(
    path: str, fingerprint: bool, source_format: str | None, as_json: bool, **settings: Any
) -> None:
    """Show what a checkpoint holds."""
    file = io.read(path, format=source_format, **settings)
    with file.checkpoint:
        facts = summary(file)
        if fingerprint:
            facts["fingerprint"] = ckptfmt.fingerprint(file.checkpoint)
    terminal.show_json(facts) if as_json else terminal.show(views.inspection(facts))


@cli.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@options.source_format
@options.reading
@options.reporting
def validate(paths: list[str], source_format: str | None, as_json: bool, **settings: Any) -> None:
    """Check files against their format's rules and their checksums."""
    reports = []
    for path in paths:
        with terminal.progress_bar("validating") as progress:
            reports.append(
                ckptfmt.validate(path, format=source_format, progress=progress, **settings)
            )
        if not as_json:
            terminal.show(views.validation(reports[-1]))
    if as_json:
        terminal.show_json({"ok": all(reports), "files": [report.to_dict() for report in reports]})
    sys.exit(0 if all(reports) else options.FAILED)


@cli.command()
@options.reporting
def formats(as_json: bool) -> None:
    """List the formats."""
    listed = {
        format.name: {
            "suffixes": list(format.suffixes),
            "read": True,
            "write": format.write is not None,
            "summary": format.summary,
        }
        for format in registry.formats()
    }
    terminal.show_json({"formats": listed}) if as_json else terminal.show(views.formats(listed))
