"""The arguments and options that several commands share."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.paths import local_path
from s1rt.runtime.plan import Mode


def _log_more(verbose: bool) -> None:
    logging.getLogger("s1rt").setLevel(logging.DEBUG if verbose else logging.INFO)


def local(output: Path | None) -> Path | None:
    return output and local_path(output)


def _changeable(bundle: Path) -> Path:
    from s1rt.runtime.bundle.reference import Reference

    if Reference.parse(bundle):
        raise S1rtError(
            "This command writes to its bundle, and a reference never changes. `s1rt pull` it first."
        )
    return bundle


Checkpoint = Annotated[str, Argument(help="A folder, or a Hub id such as owner/model.", show_default=False)]
BundlePath = Annotated[Path, Argument(callback=_changeable, help="A bundle's folder.", show_default=False)]
BundleSource = Annotated[
    str, Argument(help="A bundle's folder, or its reference from `s1rt push`.", show_default=False)
]
Output = Annotated[
    Path,
    Option("--output", "-o", callback=local, help="The folder to write. It replaces only an earlier output."),
]
Adapter = Annotated[str | None, Option(help="A LoRA adapter: a folder, or owner/repo/subfolder[@revision].")]
Family = Annotated[
    str | None,
    Option(help="vela, cua-s1, decider, classifier or laya: how it was trained.", show_default="recognised"),
]
Modality = Annotated[
    Literal["text", "multimodal"] | None,
    Option(help="Whether Cua-S1 reads text or screenshots.", show_default="as it was trained"),
]
Revision = Annotated[str | None, Option(help="The branch, tag or commit of a Hub id.")]
MaxPixels = Annotated[
    int | None, Option(help="Cua-S1's largest image, as width times height; 2073600 for 1920x1080.")
]
Gpu = Annotated[
    str, Option(help="The memory to fit into: a card, such as l4, a100 or rtx5090, or a size, such as 16GB.")
]
Engines = Annotated[
    Literal["split", "staged"] | None,
    Option(
        help="split runs s1rt's own kernels between engines. staged is TensorRT alone.",
        show_default="split, if the bundle has split graphs",
    ),
]
MaxTokens = Annotated[
    int | None, Option(help="The most tokens in one pass.", show_default="the model's context length")
]
TensorRt = Annotated[
    Literal["rtx", "classic"], Option(help="TensorRT-RTX needs no GPU to build; classic does.")
]
Backend = Annotated[
    BackendChoice, Option(help="`auto` takes the first of tensorrt, cuda and cpu that can run.")
]
Device = Annotated[int, Option(min=0, help="The number of the GPU, among those that CUDA shows.")]
PrecisionOption = Annotated[
    Precision | None, Option(help="The arithmetic to answer in.", show_default="the backend's own")
]
ExportPrecision = Annotated[
    Literal["fp32", "int8"], Option(help="int8 adds INT8 graphs for the CPU, beside the FP32 ones.")
]
Smoothing = Annotated[
    Path | None,
    Option(help="Requests like your traffic, which INT8 is fitted to.", show_default="the built-in requests"),
]
Threads = Annotated[
    int | None, Option(min=1, help="The CPU backend's threads.", show_default="S1RT_THREADS, or all cores")
]
OverflowOption = Annotated[
    Literal["error", "truncate", "window"] | None,
    Option(help="Refuse or cut text that does not fit, or put nouls to windows of it.", show_default="error"),
]
ModeOption = Annotated[
    Mode,
    Option(help="fast: one request. standard: all question kinds. audit: also edges, windows, the longest."),
]
Report = Annotated[
    Path | None,
    Option(callback=local, help="Write HTML, JSON, JUnit, Markdown and Polygraphy files to this folder."),
]
Verbose = Annotated[
    bool, Option("--verbose", "-v", callback=_log_more, help="Also say why other backends were passed over.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def family_options(**given: object) -> dict[str, object]:
    """Keep the options that were given, since a family refuses those that it does not have."""
    return {name: value for name, value in given.items() if value is not None}
