"""The `ask` command."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from s1rt.cli import options, row_options
from s1rt.cli.console import print_json
from s1rt.cli.quick_question import answer_lines, in_windows, printable, question_of, text_request
from s1rt.runtime.api.files import parse_requests, with_model
from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.files.text import Json, decode_text, encode_json, read_text
from s1rt.runtime.plan import Planner

if TYPE_CHECKING:
    from s1rt.runtime.model import Model


def _about_text(*names: str, help: str, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="A question about --text", **settings)


def ask(
    bundle: options.BundleSource,
    file: Annotated[str, Argument(help="Requests, as JSON or JSON Lines; - is standard input.")] = "-",
    backend: options.Backend = "auto",
    device: options.Device = 0,
    precision: options.PrecisionOption = None,
    threads: options.Threads = None,
    verbose: options.Verbose = False,
    overflow: options.OverflowOption = None,
    text: Annotated[
        str | None, Option(help="Ask about this text, with no JSON; - is standard input.")
    ] = None,
    question: Annotated[
        str | None, _about_text("--question", "-q", help="The question. Alone, it is answered yes or no.")
    ] = None,
    choice: Annotated[
        list[str] | None, _about_text(help="Options to choose from: a,b,c or, repeated, name=description.")
    ] = None,
    score: Annotated[list[str] | None, _about_text(help="Levels, lowest first.")] = None,
    labels: Annotated[list[str] | None, _about_text("--set", help="Labels, of which any may apply.")] = None,
    span: Annotated[list[str] | None, _about_text(help="Labels to find in the text.")] = None,
    preset: Annotated[
        list[str] | None, _about_text(help="A question that comes with the model, such as pii or labels.")
    ] = None,
    questions: Annotated[Path | None, _about_text(help="A JSON file of questions, by name.")] = None,
    redact: Annotated[
        bool, _about_text("--redact", help="Print the text without its PII, or without the --span labels.")
    ] = False,
    threshold: Annotated[
        float | None, _about_text(min=0, max=1, help="For sets and spans.", show_default="the model's")
    ] = None,
    window: Annotated[
        int | None, _about_text(help="Put a yes/no question to each window of so many tokens.")
    ] = None,
    context: Annotated[str | None, _about_text(help="The source or document to judge the text by.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Answer requests as JSON, or a question about --text in plain words."""
    from s1rt.runtime.bundle.bundle import Bundle
    from s1rt.runtime.execution.scheduler import MAX_QUEUE
    from s1rt.runtime.families.classifier.config import LABELS
    from s1rt.runtime.families.decider.planner import DeciderPlanner
    from s1rt.runtime.families.laya.planner import LayaPlanner
    from s1rt.runtime.loading import open_planner, start_model

    entries = {"choice": choice, "score": score, "set": labels, "span": span}
    named = row_options.questions_of(questions, preset)
    own = question_of(question, entries, None if preset and question is None else window)
    if preset and question is None:  # a classifier's label is its yes/no question
        named |= {name: named[name] | in_windows(window) for name in preset}
    if text is None and (own or named or redact or context or threshold is not None):
        raise S1rtError("These options ask about a text. Give it with --text.")
    if text is not None and file != "-":
        raise S1rtError("Give either a file of requests or --text. For a file of questions, use --questions.")
    if redact and (named or context or question or (own and not span)):
        raise S1rtError("--redact takes only --span and --threshold. Ask other questions apart.")
    opened = Bundle.open(bundle)
    planner = open_planner(opened, **options.family_options(overflow=overflow))
    start = partial(start_model, opened, planner, backend, MAX_QUEUE, device, precision, threads)
    if text is None:
        _answer_requests(planner, start, file)
        return
    text = _read(text) if text == "-" else text
    if redact:
        with _refusal_of("The text"), start() as model:
            redaction = model.redact(text, threshold, own["criteria"] if own else None)
        spans = [{key: value for key, value in span.items() if key != "text"} for span in redaction.spans]
        result: Json = {"text": redaction.text, "spans": spans}
        shown = printable(redaction.text).removesuffix("\n")
    else:
        if own and question is None and isinstance(planner, DeciderPlanner):  # it would be asked "null"
            raise S1rtError("A Decider model needs the question in words. Give it with --question.")
        if not (own or named):  # a model that has its own questions is asked those
            presets = getattr(planner, "presets", ())
            trained = presets if isinstance(planner, LayaPlanner) else {LABELS}.intersection(presets)
            named = {name: {"preset": name} for name in trained}
        body = with_model(
            text_request(text, context, own, named, threshold, may_cut=overflow == "truncate"), planner.name
        )
        with _refusal_of("The question"):
            planner.plan(body)  # a bad request should not have to wait for the weights
            with start() as any_model:
                response = any_model.system_one_request(body)
        result, shown = dict(response), "\n".join(answer_lines(response, list(body["questions"])))
    if as_json:
        print_json(result)
    else:
        print(shown)


def _answer_requests(planner: Planner, start: Callable[[], "Model[Planner]"], file: str) -> None:
    """Print the response to one request, or a line for each of several."""
    parsed = parse_requests(_read(file), "The input" if file == "-" else file)
    bodies = {
        name.capitalize() if len(parsed) > 1 else "The request": with_model(body, planner.name)
        for name, body in parsed.items()
    }
    for name, body in bodies.items():  # a bad request should not have to wait for the weights
        with _refusal_of(name):
            planner.plan(body)
    with start() as model:
        for name, body in bodies.items():
            with _refusal_of(name):
                response = model.system_one_request(body)
            if len(bodies) == 1:
                print_json(response)
            else:
                sys.stdout.buffer.write(encode_json(response) + b"\n")


@contextmanager
def _refusal_of(subject: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise S1rtError(printable(f"{subject} was refused ({error.status}): {error}")) from error


def _read(file: str) -> str:
    return decode_text(sys.stdin.buffer.read(), "The input") if file == "-" else read_text(Path(file))
