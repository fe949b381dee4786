"""The `compare` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from s1rt.cli import evaluation, options, row_options
from s1rt.cli.console import row_progress
from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import S1rtError

_SideBackend = Annotated[BackendChoice | None, Option(help="For that side alone.", show_default="--backend")]
_SidePrecision = Annotated[Precision | None, Option(help="For that side alone.", show_default="--precision")]


def compare(
    old: Annotated[str, Argument(help="The bundle that you serve.", show_default=False)],
    new: Annotated[str, Argument(help="The one to replace it. It may be the same.", show_default=False)],
    traffic: Annotated[
        Path,
        Argument(help="What `s1rt batch` reads, with or without labels. - reads stdin.", show_default=False),
    ],
    max_changed: Annotated[
        list[str] | None,
        Option(
            metavar="[QUESTION=]FRACTION",
            help="Fail if more of all decisions change, or of one question's. Can be repeated.",
        ),
    ] = None,
    max_accuracy_loss: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="FRACTION",
            help="Fail if a labelled question's accuracy falls by more, or the F1 of spans or a set.",
        ),
    ] = None,
    maximum: Annotated[
        str | None,
        Option("--max", metavar="refused=N", help="Allow so many rows to be refused or unreadable."),
    ] = None,
    questions: row_options.Questions = None,
    preset: row_options.Presets = None,
    old_questions: Annotated[
        Path | None, Option(help="Questions for the old model, in place of those of the same names.")
    ] = None,
    label: evaluation.Labels = None,
    text: row_options.Text = None,
    id: row_options.Id = None,
    encoding: row_options.Encoding = None,
    sheet: row_options.Sheet = None,
    map_label: evaluation.MapLabel = None,
    skip_unknown: evaluation.SkipUnknown = False,
    backend: options.Backend = "auto",
    precision: options.PrecisionOption = None,
    old_backend: _SideBackend = None,
    new_backend: _SideBackend = None,
    old_precision: _SidePrecision = None,
    new_precision: _SidePrecision = None,
    device: options.Device = 0,
    threads: options.Threads = None,
    verbose: options.Verbose = False,
    overflow: options.OverflowOption = None,
    report: evaluation.Report = None,
    as_json: options.AsJson = False,
) -> None:
    """Show which decisions change between two models. Exits with 1 on a missed limit or a refusal."""
    evaluation.prepare(report, old, new)
    from s1rt.engines.reports.comparison import comparison_report
    from s1rt.evaluate.compare import compare
    from s1rt.evaluate.limits import Rule
    from s1rt.runtime.batch.model_choice import ModelChoice

    rule = Rule.parse(maximum or "refused=0", "maximum")
    if (rule.place, rule.metric) != ("", "refused"):
        raise S1rtError("Here --max takes only refused=N. See --max-changed and --max-accuracy-loss.")
    changes = [Rule.parse_changes(each) for each in max_changed or ()]
    chosen = options.family_options(overflow=overflow)
    before = ModelChoice(old, old_backend or backend, chosen, device, old_precision or precision, threads)
    after = ModelChoice(new, new_backend or backend, chosen, device, new_precision or precision, threads)
    own = row_options.questions_of(old_questions, None)
    with evaluation.labelled_rows(
        traffic, questions, preset, label, text, id, encoding, sheet, map_label, skip_unknown
    ) as rows:
        found = compare(before, after, rows, row_progress, changes, max_accuracy_loss, rule.limit, own)
    evaluation.show(comparison_report(found), report, as_json)
