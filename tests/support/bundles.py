"""Makes bundles for tests."""

from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
VELA = FIXTURES / "vela/tiny"
CUA_BASE = FIXTURES / "cua/tiny/base"
CUA_ADAPTERS = FIXTURES / "cua/tiny/adapter"


def exported(checkpoint, output, *, adapter=None, max_pixels=None, **options):
    from s1rt.export.checkpoint import open_checkpoint  # most tests can do without importing torch
    from s1rt.export.exporter import export

    opened = open_checkpoint(str(checkpoint), adapter=adapter and str(adapter), max_pixels=max_pixels)
    return export(opened, output, **options)


def compiled(checkpoint, output, *, max_tokens=None, **options):
    from s1rt.engines.build import build

    return build(exported(checkpoint, output, **options), max_tokens=max_tokens)
