"""Measures how the CPU time and the peak memory of eval, compare and calibrate grow with the rows.

    python -m benchmarks.evaluation BUNDLE LABELLED.jsonl --rows 200

Each command runs in a process of its own: on one row, which shows its fixed cost, on `--rows`, and on ten
times as many. The file's lines are repeated as needed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path


def measure(arguments: list[str | Path]) -> tuple[float, float]:
    """Run s1rt, and return its CPU seconds and its peak megabytes."""
    command = [sys.executable, "-m", "s1rt", *arguments]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 1):  # calibrate declines one row
            log.seek(0)
            sys.exit(log.read())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Path)
    parser.add_argument("labelled", type=Path)
    parser.add_argument("--rows", type=int, default=200)
    options = parser.parse_args()
    lines, bundle = options.labelled.read_bytes().splitlines(), options.bundle
    sizes = (1, options.rows, 10 * options.rows)
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder) / "rows.jsonl"
        commands: list[list[str | Path]] = [
            ["eval", bundle, rows],
            ["compare", bundle, bundle, rows],
            ["calibrate", bundle, rows, "-o", Path(folder) / "calibrated"],
        ]
        for command in commands:
            seconds = []
            for size in sizes:
                with rows.open("wb") as file:
                    file.writelines(line + b"\n" for line in islice(cycle(lines), size))
                used, megabytes = measure([*command, "--backend", "cpu", "--threads", "1"])
                seconds.append(used)
                print(f"{command[0]:10}{size:7,} rows {used:7.1f} s {megabytes:6.0f} MB", flush=True)
            fixed, few, many = seconds
            print(f"{command[0]}: {(many - fixed) / (few - fixed):.1f} times the time, beyond the fixed cost")


if __name__ == "__main__":
    main()
