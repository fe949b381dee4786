"""Made-up verifications, for the tests of the reports."""

from dataclasses import replace

from s1rt.engines.verify.results import Change, Check, Evidence, Measure, Target, Verification
from s1rt.runtime.bundle.manifest import Build, Engine, Profile, Source
from s1rt.runtime.plan import MarkedSpan
from s1rt.runtime.progress import Activity
from s1rt.store.qualification import Qualification

TARGETS = (
    Target("bundle", "Files and engines", Evidence.BUILT),
    Target("fp32", "FP32 twins", Evidence.CPU),
    Target("bf16", "BF16 engine graphs", Evidence.CPU),
    Target("tensorrt", "TensorRT engines", Evidence.GPU, skipped="There is no GPU."),
)
BUILD = Build(
    "rtx4090",
    "rtx",
    "1.7",
    (Profile({"tokens": 1024}, 300_000_000), Profile({"tokens": 8192}, 2_000_000_000)),
    {"stage0": Engine("engines/stage0.engine", "0" * 64, 8_000_000_000)},
    device_bytes=10_500_000_000,
    targets=(89,),
)


def passing(**fields):
    checks = (
        Check("bundle", "files", "hashes", True),
        Check("fp32", "states", "stage0", True, worst=Measure(0.0, 2e-4), cached=True),
        Check("fp32", "states", "stage1", True, worst=Measure(3e-6, 2e-4)),
        Check("bf16", "states", "stage0", True, worst=Measure(0.02, 0.07, 0.02), mean=Measure(0.002, 0.009)),
        Check("bf16", "answers", "choice", True, worst=Measure(0.004, 0.02, 0.005)),
    )
    verification = Verification(
        bundle="build/vela",
        model="vela-tiny",
        source=Source("owner/vela", "main", None, "ab" * 32),
        build=BUILD,
        frozen="build/vela/frozen",
        mode="standard",
        cases=("signals", "guard"),
        date="2026-01-02",
        tools={"s1rt": "0.1.0"},
        targets=TARGETS,
        checks=checks,
        changes=(),
        notes=(),
        qualification=None,
        activities=(Activity("hash files", 0.0, 0.5), Activity("run fp32", 0.5, 1.5, cached=True)),
        first_result_seconds=1.25,
        seconds=2.0,
    )
    return replace(verification, **fields)


def failing(**fields):
    faults = (
        Check("bf16", "states", "stage1", False, "too far in signals", Measure(0.9, 0.08, 0.02)),
        Check("bf16", "structure", "heads", False, "an output is missing"),
    )
    lost, gained = (MarkedSpan(5, 8, "PERSON"),), (MarkedSpan(12, 16, "CITY"),)
    change = Change("bf16", "guard", "pii", False, "2 spans changed", "Call Ann in Oslo.", lost, gained)
    return replace(passing(checks=passing().checks + faults, changes=(change,)), **fields)


def quoting(text):
    """A failed verification with `text` wherever a request, a path or a name can reach."""
    span = (MarkedSpan(0, len(text), text),)
    return passing(
        bundle=text,
        model=text,
        source=Source(text, text, text, "ab" * 32),
        frozen=text,
        cases=(text,),
        targets=(*TARGETS[:-1], replace(TARGETS[-1], skipped=text)),
        checks=(Check("bf16", "states", text, False, text, Measure(0.9, 0.08)),),
        changes=(Change("bf16", text, text, False, text, text, span, span),),
        notes=(text,),
        qualification=Qualification(text, "standard", "2026-01-01", {}),
        activities=(Activity(text, 0.0, 1.0, note=text),),
    )
