"""The part of every export cache key that says which code did the work."""

import inspect
from functools import cache

import s1rt.export
import s1rt.runtime
import s1rt.scoring
from s1rt.runtime import axes, layout, manifest
from s1rt.runtime.cache import source_digest, tool_versions
from s1rt.runtime.digests import digest_of

TOOLS = ("torch", "transformers", "peft", "onnx", "onnx-ir", "onnxscript", "tokenizers")


@cache
def code_key() -> str:
    shared = [inspect.getsource(module) for module in (axes, layout, manifest)]  # which graphs bake in
    return digest_of(tool_versions(*TOOLS), source_digest(s1rt.export), shared)


@cache
def runtime_key() -> str:
    """For results that also depend on how requests are planned and scored."""
    return digest_of(source_digest(s1rt.runtime), source_digest(s1rt.scoring))
