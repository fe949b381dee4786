"""The part of every export cache key that says which code did the work."""

import inspect
from functools import cache

import s1rt.export
import s1rt.runtime.api
import s1rt.runtime.execution
import s1rt.runtime.families
import s1rt.runtime.images
import s1rt.scoring
from s1rt.export.storage.cache import source_digest, tool_versions
from s1rt.runtime.bundle import manifest, shapes
from s1rt.runtime.execution import tables
from s1rt.runtime.files.digests import digest_of

TOOLS = ("torch", "transformers", "peft", "onnx", "onnx-ir", "onnxscript", "tokenizers")


@cache
def code_key() -> str:
    constants = [inspect.getsource(module) for module in (shapes, tables, manifest)]  # which graphs hold
    return digest_of(tool_versions(*TOOLS), source_digest(s1rt.export), constants)


@cache
def runtime_key() -> str:
    """Identify the code that plans and scores requests, on which frozen answers depend too."""
    runtime = s1rt.runtime
    packages = runtime.api, runtime.families, runtime.images, runtime.execution, s1rt.scoring
    return digest_of([source_digest(package) for package in packages])
