"""The part of every export cache key that says which code did the work."""

import inspect
from functools import cache

import s1rt.export
import s1rt.runtime
import s1rt.scoring
import s1rt.store
from s1rt.runtime.bundle import manifest, shapes
from s1rt.runtime.execution import tables
from s1rt.runtime.files.digests import digest_of
from s1rt.store.cache import source_digest, tool_versions

TOOLS = ("torch", "transformers", "peft", "onnx", "onnx-ir", "onnxscript", "tokenizers")


@cache
def code_key() -> str:
    constants = [inspect.getsource(module) for module in (shapes, tables, manifest)]  # which graphs hold
    return digest_of(tool_versions(*TOOLS), source_digest(s1rt.export), constants)


@cache
def runtime_key() -> str:
    """Identify all else that may shape frozen tensors: the code that plans, scores, gates and writes them."""
    return digest_of([source_digest(package) for package in (s1rt.runtime, s1rt.scoring, s1rt.store)])
