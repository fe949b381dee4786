"""The `ask` command."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from s1rt.cli import options
from s1rt.cli.console import print_json
from s1rt.cli.quick_question import NAME, answer_lines, printable, question_of
from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.files.text import Json, decode_text, encode_json, read_text
from s1rt.runtime.requests.files import parse_requests, read_questions, with_model, with_presets
from s1rt.runtime.requests.texts import as_text


def _about_text(*names: str, help: str, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="A question about --text", **settings)


def ask(
    bundle: options.BundlePath,
    file: Annotated[str, Argument(help="Requests, as JSON or JSON Lines; - is standard input.")] = "-",
    backend: options.Backend = "auto",
    device: options.Device = 0,
    precision: options.PrecisionOption = None,
    threads: options.Threads = None,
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
        list[str] | None, _about_text(help="A question that comes with the model: pii, halu or relevance.")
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
    from s1rt.runtime.families.vela.model import VelaModel
    from s1rt.runtime.loading import open_planner, start_model

    opened = Bundle.open(bundle)
    entries = {"choice": choice, "score": score, "set": labels, "span": span}
    own = question_of(question, entries, window)
    asked = with_presets(read_questions(questions) if questions else {}, preset or ())
    if text is None:
        if own or asked or redact or context or threshold is not None:
            raise S1rtError("These options ask about a text. Give it with --text.")
        bodies = parse_requests(_read(file), "The input" if file == "-" else file)
    elif file != "-":
        raise S1rtError("Give either a file of requests or --text. For a file of questions, use --questions.")
    elif redact:
        if asked or context or (own and (question or not span)):
            raise S1rtError("--redact takes only --span and --threshold. Ask other questions apart.")
        text, bodies = _read(text) if text == "-" else text, {}
    else:
        text = _read(text) if text == "-" else text
        bodies = {"": _request(text, context, asked | ({NAME: own} if own else {}), threshold)}

    planner = open_planner(opened)
    if redact and not hasattr(planner, "presets"):
        raise S1rtError(f"A {opened.manifest.family} model finds no spans, so it cannot redact. Use Vela.")
    bodies = {name: with_model(body, planner.name) for name, body in bodies.items()}
    which = "The request"
    try:
        for name, body in bodies.items():  # a bad request should not have to wait for the weights
            which = name.capitalize() if len(bodies) > 1 else which
            planner.plan(body)
        which = "A request" if len(bodies) > 1 else which
        with start_model(opened, planner, backend, MAX_QUEUE, device, precision, threads) as model:
            if text is not None and redact and isinstance(model, VelaModel):
                redaction = model.redact(text, threshold, labels=own["criteria"] if own else None)
                if as_json:
                    print_json(redaction)
                else:
                    print(printable(redaction.text), end="" if redaction.text.endswith("\n") else "\n")
            for body in bodies.values():
                response = model.system_one_request(body)
                if text is not None and not as_json:
                    print(*answer_lines(response, list(body["questions"])), sep="\n")
                elif len(bodies) == 1:
                    print_json(response)
                else:
                    sys.stdout.buffer.write(encode_json(response) + b"\n")
    except RequestError as error:
        raise S1rtError(printable(f"{which} was refused ({error.status}): {error}")) from error


def _read(file: str) -> str:
    return decode_text(sys.stdin.buffer.read(), "The input") if file == "-" else read_text(Path(file))


def _request(text: str, context: str | None, questions: Mapping[str, Json], threshold: float | None) -> Json:
    """Build a request that reads all of the text, or is refused."""
    if not questions:
        raise S1rtError(
            "What do you want to know about the text? Give --question for yes or no, or --choice, --score, "
            "--set, --span, --preset, --questions or --redact."
        )
    key = "answer" if any(each.get("preset") == "halu" for each in questions.values()) else "user"
    completed = {}
    for name, question in questions.items():
        finds_spans = question.get("type") == "span" or question.get("preset") in ("pii", "halu")
        completed[name] = {"require_full_input": question.get("overflow") != "truncate", **question}
        if finds_spans and context is not None:
            completed[name].setdefault("over", key)
        if threshold is not None and (finds_spans or question.get("type") == "set"):
            completed[name]["threshold"] = threshold
    if key == "answer" and context is None:
        raise S1rtError("The halu preset checks the text against a source. Give that with --context.")
    return {
        "state": as_text(text if context is None else {key: text, "context": context}),
        "questions": completed,
    }
