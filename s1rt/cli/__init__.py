"""The command line: a thin layer on the packages, which each command imports only as it needs them."""

import logging
import sys
import traceback
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from s1rt.cli import (
    ask,
    batch,
    bench,
    calibrate,
    compare,
    compile,
    eval,
    inspect,
    serve,
    ship,
    slim,
    verify,
)
from s1rt.cli.console import BAD_INPUT, CRASHED, escape_unprintable, stderr
from s1rt.runtime.errors import S1rtError


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        """Typer 0.29 shows a flag as `<bool>`, as if it took a value."""
        parameters = super().get_params(ctx)
        for flag in (each for each in parameters if getattr(each, "is_flag", False)):
            flag.metavar = ""
        return parameters


class _Group(TyperGroup, _Command):
    pass


app = typer.Typer(
    cls=_Group,
    help="Compile classifiers and decision models to TensorRT engines, verify them, and run them.\n\n"
    "Exit status: 0 fine, 1 a check failed, 2 bad input or set-up, 3 a fault in s1rt.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (
    *(compile.compile, compile.export, compile.freeze, compile.build, verify.verify),
    *(eval.eval, compare.compare, calibrate.calibrate),
    *(ask.ask, batch.batch, serve.serve),
    *(slim.slim, ship.push, ship.pull, inspect.inspect, bench.bench),
):
    app.command(cls=_Command)(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(metadata.version("s1rt"))
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    logger = logging.getLogger("s1rt")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False


def main(arguments: list[str] | None = None) -> None:
    escape_unprintable()
    try:
        app(arguments, prog_name="s1rt")
    except (S1rtError, OSError) as error:
        stderr.print(f"error: {error}")
        sys.exit(BAD_INPUT)
    except Exception:  # Python would exit with 1, which to a CI job means that a check failed
        traceback.print_exc()
        stderr.print("error: this is a fault in s1rt. Please report it, with the lines above.")
        sys.exit(CRASHED)
