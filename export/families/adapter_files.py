"""Refuses an adapter that was saved with another tokenizer, chat template or settings than its base has.

A bundle takes all those from the base, and the reference does too, so no later check would notice.
"""

from s1rt.export.checkpoint.locate import Location
from s1rt.export.families.decider.settings import SETTINGS
from s1rt.runtime.api.json_checks import quoted
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.vela.config import CALIBRATION
from s1rt.runtime.files.text import Json, read_settings, read_text
from s1rt.runtime.tokenizer import read_tokenizer

_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_PROBE = "Zoë's CARD was charged 1,234.50 twice!\n\n  Write to nora.lind@example.com (東京)."


def require_base_files(base: Location, adapter: Location) -> None:
    """Compare what the files mean, since saving the same tokenizer again rewrites its files."""
    if difference := _difference(base, adapter):
        raise CheckpointError(
            f"The adapter {adapter.name} has {difference} than {base.name}, which s1rt would not use. "
            "Save the model with PEFT's merge_and_unload, with those files beside it, and compile that."
        )


def _difference(base: Location, adapter: Location) -> str | None:
    if tokens := _tokens(adapter):
        known = _tokens(base)
        if strays := [token for token, id in tokens.items() if known.get(token) != id]:
            return f"another tokenizer (with {quoted(strays[0])} as token {tokens[strays[0]]})"
    if (ids := _probe_ids(adapter)) and ids != _probe_ids(base):
        return "another tokenizer (which splits text otherwise)"
    if (template := _chat_template(adapter)) and template != _chat_template(base):
        return "another chat template"
    names = (
        name for name in (SETTINGS, CALIBRATION) if (own := _json(adapter, name)) and own != _json(base, name)
    )
    return next((f"another {name}" for name in names), None)


def _tokens(location: Location) -> Json:
    path, added = (
        location.file(_TOKENIZER),
        _json(location, _TOKENIZER_CONFIG).get("added_tokens_decoder", {}),
    )
    vocabulary = (
        read_tokenizer(path, CheckpointError).get_vocab() if path.exists() else _json(location, "vocab.json")
    )
    return {
        **vocabulary,
        **_json(location, "added_tokens.json"),
        **{each["content"]: int(id) for id, each in added.items()},
    }


def _probe_ids(location: Location) -> list[int] | None:
    path = location.file(_TOKENIZER)
    return (
        read_tokenizer(path, CheckpointError).encode(_PROBE, add_special_tokens=False).ids
        if path.exists()
        else None
    )


def _chat_template(location: Location) -> object:
    if (path := location.file("chat_template.jinja")).exists():
        return read_text(path, CheckpointError).strip()
    template = (_json(location, _TOKENIZER_CONFIG) | _json(location, "chat_template.json")).get(
        "chat_template"
    )
    return template.strip() if isinstance(template, str) else template


def _json(location: Location, name: str) -> Json:
    return read_settings(path, Json) if (path := location.file(name)).exists() else {}
