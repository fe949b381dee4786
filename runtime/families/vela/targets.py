"""Works out what a System One question reads: its parts and, for a span question, its fields."""

from functools import partial

from s1rt.runtime.families.vela.request import Coverage, Reading
from s1rt.runtime.families.vela.state import State, empty_part
from s1rt.runtime.requests.refusals import Location, invalid


def target_roles(over: object, state: State, location: Location) -> tuple[str, ...]:
    """Return the parts that `over` names, in the order of the state. None names them all."""
    present = tuple(state.parts)
    if over is None:
        return present
    roles = set()
    for item in _items(over):
        if not isinstance(item, str):
            raise invalid(location, "over must be a state key, a part name or a list of them")
        if (role := state.role_of(item)) is None:
            known = f"fields: {sorted(state.fields)}, parts: {list(present)}"
            raise invalid(location, f"'{item}' is not a field of the state ({known})")
        roles.add(role)
    if not roles:
        raise invalid(location, "over must not be empty")
    return tuple(role for role in present if role in roles)


def span_reading(
    over: object, roles: tuple[str, ...], state: State, about_answer: bool, *, pii: bool
) -> tuple[tuple[str, ...], Reading]:
    """Return a span question's target and how it is read, given the `target_roles` of its `over`.

    `about_answer` marks a hallucination question, which makes sense only of the answer. `pii` marks that
    preset, which reads every key unless `over` narrows it.
    """
    pii = pii and not state.legacy
    whole = partial(Reading, whole_words=state.is_text or not state.legacy, whole_addresses=pii)
    if state.is_plain:
        return roles, whole()
    if over is None and about_answer and "answer" in state.blank_parts:
        raise empty_part("answer")
    named_texts = state.is_text or (pii and (over is None or len(roles) > 1))
    if over is None and "answer" in roles and (about_answer or not named_texts):
        roles = ("answer",)
    elif over is None and not named_texts:
        roles = roles[:1]

    if named_texts and over is not None:
        names = set(_items(over))
        whole_parts = {state.role_of(str(name)) for name in names - state.fields.keys()}
        fields = {name: f for name, f in state.fields.items() if name in names or f.role in whole_parts}
    elif isinstance(over, str) and over in state.fields:
        fields = {over: state.fields[over]}
    else:
        fields = {name: field for name, field in state.fields.items() if field.role in roles}

    left = (*(name for name in state.fields if name not in fields), *state.repeated_keys)
    if not named_texts:
        one_field = isinstance(over, str) and over in fields
        coverage = Coverage(tuple(fields), left, state.is_parsed)
        return roles, whole(fields if one_field else {}, coverage=coverage)
    own_text = None
    if len(roles) > 1:
        roles, own_text = ("user",), state.joined.text
        fields = {name: state.joined.fields[name] for name in fields}
    coverage = Coverage(tuple(fields), left, parsed=False)
    return roles, whole(fields, names_inputs=True, own_text=own_text, coverage=coverage)


def _items(over: object) -> list[object]:
    return list(over) if isinstance(over, (list, tuple)) else [over]
