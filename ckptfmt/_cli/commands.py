"""The commands. Each imports its operation by naming it, as in `ckptfmt.convert`."""

import sys
from collections.abc import Iterable
from typing import Any

import click

import ckptfmt
from ckptfmt._checks.inspect import all_statistics, summary
from ckptfmt._cli import inspection, options, terminal, views
from ckptfmt._cli.progress import progress_bar
from ckptfmt._files import io, registry
from ckptfmt._model.options import spelt_as_flags
from ckptfmt._model.report import Report


@click.group(
    cls=options.Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(ckptfmt.__version__, prog_name="ckptfmt")
@click.pass_context
def cli(context: click.Context) -> None:
    """Convert, inspect, validate and reset checkpoints, with no framework installed.

    Exit status: 0 done; 1 refused, invalid or different; 2 wrong usage.
    """
    context.with_resource(spelt_as_flags())
    context.with_resource(terminal.warnings_told())


@cli.command()
@click.argument("src")
@click.argument("dst")
@options.source_format
@click.option(
    "--to", "format", metavar="FORMAT", help="The output's format; by default, its suffix tells."
)
@options.flag("--weights-only", "Publish: keep only the weights and the settings that they need.")
@options.flag("--ema", "Publish the averaged weights in place of the trained ones.")
@options.adapter
@options.rules
@click.option("--dtype", help="Round the floating-point weights to this type, such as bf16.")
@options.dry_run
@options.flag("--allow-loss", "Write what the format can hold, instead of refusing.")
@options.max_shard_size
@options.reading
@options.writing
@options.reporting
def convert(
    src: str, dst: str, force: bool, no_fsync: bool, as_json: bool, **settings: Any
) -> None:
    """Copy the checkpoint SRC to DST, in another format."""
    options.check_free(dst, force or settings["dry_run"])
    with progress_bar("converting") as progress:
        report = ckptfmt.convert(src, dst, fsync=not no_fsync, progress=progress, **settings)
    terminal.tell("note", report.notes)
    _show(report, views.conversion(report, settings["dry_run"]), as_json)


@cli.command()
@click.argument("target")
@click.argument("source")
@click.option("-o", "--output", metavar="OUT", help="Where to write the result.")
@options.adapter
@options.reset_policy
@click.option("--check", metavar="FILE.npz", help="Run the new graph, and compare its outputs.")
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
    with progress_bar("resetting") as progress:
        report = ckptfmt.reset(
            target, source, output, fsync=not no_fsync, progress=progress, **settings
        )
    terminal.tell("note", report.notes)
    terminal.tell("warning", report.warnings)
    lines = views.planned_reset(report) if output is None else views.reset(report, output)
    _show(report, lines, as_json)


@cli.command()
@click.argument("target")
@click.argument("source")
@click.option("-o", "--output", required=True, metavar="RULES", help="Where to write the rules.")
@options.reading
@options.force
@options.reporting
def match(
    target: str, source: str, output: str, force: bool, as_json: bool, **settings: Any
) -> None:
    """Work out the rules by which SOURCE becomes the weights of TARGET.

    TARGET is a graph, or a checkpoint of the same model in another framework. Give it the
    checkpoint that a graph was exported from, and it proves them.
    """
    options.check_free_for_text(output, force, "rules")
    report = ckptfmt.match(target, source, output, **settings)
    _show(report, views.matching(report, output), as_json)
    sys.exit(options.FAILED if report.unmatched else 0)


@cli.command()
@click.argument("path")
@options.flag("--stats", "Read every tensor, and show its range, norm and histogram.")
@click.option("--all", "everything", is_flag=True, help="List every tensor, without folding.")
@options.flag("--fingerprint", "Read the weights, and print their SHA-256 fingerprint.")
@options.source_format
@options.reading
@options.reporting
def inspect(
    path: str,
    stats: bool,
    everything: bool,
    fingerprint: bool,
    source_format: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Show what a checkpoint holds."""
    file = io.read(path, format=source_format, **settings)
    with file.checkpoint, progress_bar("reading") as progress:
        facts = summary(file)
        if stats:
            facts["stats"] = all_statistics(file.checkpoint, progress)
        if fingerprint:
            facts["fingerprint"] = ckptfmt.fingerprint(file.checkpoint)
    _show(facts, inspection.lines(facts, everything=everything), as_json)


@cli.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--schema", metavar="FILE", help="Check against this description.")
@options.flag("--resumable", "Report what an exact resume would lack.")
@click.option(
    "--reset-into",
    metavar="TARGET",
    help="Prove that a reset would succeed, with the options below.",
)
@options.reset_policy
@click.option(
    "--allow-inf",
    multiple=True,
    metavar="PATTERN",
    help="Weights that may be infinite, such as masks.",
)
@options.flag("--strict", "Fail on warnings too.")
@options.flag("--staged", "Take the paths as a commit's files, and check what they belong to.")
@click.option("--junit", "junit_path", metavar="FILE", help="Write the findings as JUnit XML too.")
@options.source_format
@options.reading
@options.reporting
def validate(
    paths: list[str],
    staged: bool,
    junit_path: str | None,
    source_format: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Check checkpoints for damage and for sense, and report all that is wrong."""
    if junit_path is not None:
        from ckptfmt._cli import junit

        junit.check_destination(junit_path)
    if staged:
        from ckptfmt._files.staged import checkpoints_among

        paths = checkpoints_among(paths)
    settings, reports = options.only_given(settings), []
    for path in paths:
        with progress_bar("validating") as progress:
            report = ckptfmt.validate(path, format=source_format, progress=progress, **settings)
        reports.append(report)
        terminal.tell("note", report.notes)
        if not as_json:
            terminal.show(views.validation(report))
    if as_json:
        terminal.show_json({"ok": all(reports), "files": [report.to_dict() for report in reports]})
    if junit_path is not None:
        junit.write(reports, junit_path, strict="strict" in settings)
    sys.exit(0 if all(reports) else options.FAILED)


@cli.command()
@click.argument("path")
@click.option("-o", "--output", metavar="FILE", help="Where to write it; by default, to stdout.")
@options.source_format
@options.reading
@options.force
@options.reporting
def schema(
    path: str,
    output: str | None,
    source_format: str | None,
    force: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Describe what the checkpoint PATH holds, for `validate --schema`."""
    from ckptfmt._checks.schema_writer import make_schema

    if output is not None:
        options.check_free_for_text(output, force, "a schema")
    result = make_schema(path, output, format=source_format, **settings)
    terminal.tell("note", result.notes)
    lines = result.text.removesuffix("\n").split("\n") if output is None else [f"wrote {output}"]
    _show({"path": output, "schema": result.text, "notes": result.notes}, lines, as_json)


@cli.command()
@click.argument("a")
@click.argument("b")
@click.option("--rtol", type=float, default=0.0, help="Floats may differ by this part of A's.")
@click.option("--atol", type=float, default=0.0, help="Floats may differ by this much more.")
@options.flag("--weights-only", "Compare nothing but the weights.")
@click.option("--rules", metavar="FILE", help="Apply these rules to A first.")
@click.option("--all", "everything", is_flag=True, help="List every difference, without folding.")
@options.reading
@options.reporting
def diff(a: str, b: str, everything: bool, as_json: bool, **settings: Any) -> None:
    """Compare two checkpoints of any formats, exactly unless a tolerance is given."""
    from ckptfmt._cli import difference

    report = ckptfmt.diff(a, b, **settings)
    terminal.tell("note", report.notes)
    _show(report, difference.lines(report, everything=everything), as_json)
    sys.exit(0 if report.equal else options.FAILED)


@cli.command("report")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("-o", "--output", required=True, metavar="FILE", help="Where to write the page.")
@options.reading
@options.force
@options.reporting
def write_report(
    paths: list[str], output: str, force: bool, as_json: bool, **settings: Any
) -> None:
    """Write an HTML page on what happened in a run's folder, or in some checkpoints."""
    from ckptfmt._cli import run_report

    options.check_free_for_text(output, force, "a report")
    with progress_bar("reading") as progress:
        report = ckptfmt.report(paths, output, progress=progress, **settings)
    terminal.tell("note", report.notes)
    _show(report, run_report.lines(report), as_json)


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


@cli.command()
@click.argument("sources", nargs=-1, required=True, metavar="SRC...")
@click.option("-o", "--output", required=True, metavar="OUT", help="Where to write the mean.")
@click.option("--last", type=int, metavar="N", help="Take a run's last N saves.")
@click.option("--best", type=int, metavar="N", help="Take a run's best N saves.")
@click.option("--metric", metavar="NAME", help="Tell the best by this; by default, as the run did.")
@click.option("--mode", type=click.Choice(["min", "max"]), help="Which --metric is the best.")
@click.option("--weights", type=_numbers, metavar="W,W,...", help="A weight for each source.")
@click.option("--decay", type=float, help="Weigh them as an exponential moving average.")
@click.option(
    "--to", "format", metavar="FORMAT", help="The output's format; by default, its suffix tells."
)
@click.option("--dtype", help="Round the mean to this type, such as bf16.")
@click.option(
    "--allow-inf", multiple=True, metavar="PATTERN", help="Weights that are masks with infinities."
)
@options.flag("--allow-loss", "Write what the format can hold, instead of refusing.")
@options.max_shard_size
@options.reading
@options.flag("--no-fsync", "Don't wait until the output is on the disk.")
@options.force
@options.reporting
def average(
    sources: list[str], output: str, force: bool, no_fsync: bool, as_json: bool, **settings: Any
) -> None:
    """Write the mean of the weights of checkpoints, or of the saves in a run's folder."""
    options.check_free(output, force)
    with progress_bar("averaging") as progress:
        report = ckptfmt.average(sources, output, fsync=not no_fsync, progress=progress, **settings)
    terminal.tell("note", report.notes)
    _show(report, views.averaging(report), as_json)


@cli.command("list")
@click.argument("folder")
@click.option(
    "--metric", metavar="NAME", help="Rank the saves by this; by default, as the run did."
)
@options.choice("--mode", ["min", "max"], "Whether the lowest or the highest --metric is the best.")
@options.flag("--quick", "Read only the headers, and so miss damage to the tensors.")
@options.reporting
def list_saves(folder: str, metric: str | None, mode: Any, quick: bool, as_json: bool) -> None:
    """List the saves in the FOLDER of a Manager or a Trainer, in the order they were made."""
    from ckptfmt._files.runs.listing import list_run

    given = options.only_given({"mode": mode})
    with progress_bar("checking") as progress:
        listing = list_run(folder, metric=metric, verify=not quick, progress=progress, **given)
    _show(listing, views.run(listing), as_json)


@cli.command()
@options.reporting
def formats(as_json: bool) -> None:
    """List the formats, and what each can hold."""
    listed = {
        format.name: {
            "suffixes": list(format.suffixes),
            "read": True,
            "write": format.write is not None,
            "holds": list(format.holds),
            "summary": format.summary,
        }
        for format in registry.formats()
    }
    _show({"formats": listed}, views.formats(listed), as_json)


def _show(result: Report | dict[str, Any], lines: Iterable[str], as_json: bool) -> None:
    """Print a result as JSON, or else its lines of text."""
    if as_json:
        terminal.show_json(result.to_dict() if isinstance(result, Report) else result)
    else:
        terminal.show(lines)
