"""Makes bundles for tests."""

from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
VELA = FIXTURES / "vela/tiny"
TOY = FIXTURES / "vela/toy"
CUA_BASE = FIXTURES / "cua/tiny/base"
CUA_ADAPTERS = FIXTURES / "cua/tiny/adapter"


def exported(checkpoint, output, *, adapter=None, max_pixels=None, **options):
    from s1rt.export.exporter import export
    from s1rt.export.families.open import open_checkpoint  # most tests can do without importing torch

    family = "cua-s1" if adapter and Path(checkpoint).name == CUA_BASE.name else None
    opened = open_checkpoint(
        str(checkpoint), adapter=adapter and str(adapter), max_pixels=max_pixels, family=family
    )
    return export(opened, output, **options)


def compiled(checkpoint, output, *, max_tokens=None, engines=None, **options):
    from s1rt.engines.build.build import build

    return build(exported(checkpoint, output, **options), max_tokens=max_tokens, engines=engines)
