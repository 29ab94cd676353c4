"""Time ckptfmt, its peers and the machine's limit, interleaved, and print ratios and verdicts."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    chart,
    command_rows,
    disk,
    frozen_rows,
    growth_rows,
    live_rows,
    model_rows,
    remote_rows,
    results,
    resume_rows,
    small_rows,
)
from benchmarks.setting import Setting

ROWS = {
    "durable": live_rows.durable,
    "unsynced": live_rows.unsynced,
    "cold": live_rows.cold,
    "warm": live_rows.warm,
    "resume": resume_rows.resume,
    "model": model_rows.model,
    "s3": remote_rows.s3,
    "stall": live_rows.stall,
    "lora": frozen_rows.lora,
    "safetensors": command_rows.to_safetensors,
    "onnx": command_rows.to_onnx,
    "inspect": command_rows.inspect,
    "small": small_rows.small,
    "growth": growth_rows.growth,
}


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="all by default")
    parser.add_argument("--rounds", type=int, default=5, help="after one to warm up and check")
    parser.add_argument("--scale", type=float, default=1, help="the workload's size; 1 is 1.49 GB")
    parser.add_argument("--folder", help="where to write, on a real disk; by default, in TMPDIR")
    parser.add_argument("--no-peers", action="store_true", help="only us and each baseline")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the ratios there")
    return parser.parse_args(arguments)


def main(options: argparse.Namespace) -> None:
    measured = []
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        setting = Setting(
            Path(folder).absolute() / "row", options.scale, options.rounds, not options.no_peers
        )
        print(results.heading(), flush=True)
        for row in options.rows:
            disk.clear(setting.folder)
            for result in ROWS[row](setting):
                print(results.row(result), flush=True)
                measured.append(result)
    print(f"\n{results.verdicts(measured)}")
    if options.chart:
        options.chart.write_text(chart.svg(measured))


if __name__ == "__main__":
    main(parse())
