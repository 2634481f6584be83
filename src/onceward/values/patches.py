"""What JSON loses of a value, as a patch that is stored beside it.

A `Counter` that comes back as a `dict`, or a time that comes back without its zone, is equal to the
original and behaves differently. `difference` finds such parts, and `mend` puts them back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from datetime import date, datetime, time, timedelta
from typing import Any

from onceward.jsontext import dumps
from onceward.values.flattening import (
    UNSET,
    Classes,
    Unstorable,
    fill,
    flatten,
    flatten_checked,
    is_model,
    parts_of,
    rebuild,
    unset_fields,
)
from onceward.values.keys import ATOMS

Patch = dict[str, Any]
"""Either `{"is": flattened value}` or `{"parts": {label: patch}}`."""

_EQUAL_IS_SAME = ATOMS | {bytes, date, timedelta}


def difference(
    value: Any, back: Any, classes: Classes, generated: Collection[str] | None = None
) -> Patch | None:
    """What turns `back` into `value`, or `None` if they already behave alike.

    A field that is named in `generated` is in the patch even where both have the same value, since
    it may have another tomorrow. With `generated`, what cannot be stored is left out, not refused.
    """
    kind = type(value)
    if kind is not type(back):
        return replacement(value, classes)
    if value is back or (kind in _EQUAL_IS_SAME and value == back):
        return None
    if kind in ATOMS:
        return {"is": value}
    if not generated:  # Most lists and models need not be taken apart.
        if kind is list and _are_same_data(value, back):
            return None
        if is_model(kind) and _have_same_fields(value, back):
            is_same = value.__pydantic_fields_set__ == back.__pydantic_fields_set__
            return None if is_same else {"parts": {UNSET: {"is": unset_fields(value)}}}
    parts, others = parts_of(value), parts_of(back)
    if parts is None or others is None:
        return None if _alike(value, back, classes) else replacement(value, classes)
    if list(parts) != list(others):
        return replacement(value, classes)
    found = {}
    for label, part in parts.items():
        other = others[label]
        if part is other and not generated:
            continue
        try:
            if generated and label.strip("'") in generated:
                found[label] = replacement(part, classes)
            elif patch := difference(part, other, classes, generated):
                found[label] = patch
        except Unstorable as error:
            if generated is None:
                raise error.inside(value, label) from None
    return {"parts": found} if found else None


def _are_same_data(values: Collection[Any], others: Collection[Any]) -> bool:
    """Whether both hold the same texts, numbers and lists of those, as most members are."""
    if len(values) != len(others):
        return False
    for value, other in zip(values, others):  # noqa: B905
        if value is other:
            continue
        if (kind := type(value)) is not type(other):
            return False
        if kind in _EQUAL_IS_SAME or kind is float:
            if value != other or (kind is float and not value and repr(value) != repr(other)):
                return False
        elif kind is not list or not _are_same_data(value, other):
            return False
    return True


def _have_same_fields(model: Any, other: Any) -> bool:
    fields, others = vars(model), vars(other)
    if model.__pydantic_extra__ or model.__pydantic_private__ or list(fields) != list(others):
        return False
    is_bare = not (other.__pydantic_extra__ or other.__pydantic_private__)
    return is_bare and _are_same_data(fields.values(), others.values())


def replacement(value: Any, classes: Classes) -> Patch:
    """The patch that gives `value`, whatever it is applied to."""
    return {"is": flatten_checked(value, classes)}


def mend(back: Any, patch: Patch, classes: Classes) -> Any:
    """Apply a patch. Raises `ValueError` if the type has changed too much since it was made."""
    if "is" in patch:
        return rebuild(patch["is"], classes)
    if list(patch["parts"]) == [UNSET] and hasattr(back, "__pydantic_fields_set__"):
        # By far the most common patch, so it does not take the model apart.
        back.__pydantic_fields_set__.difference_update(patch["parts"][UNSET]["is"].split())
        return back
    parts = parts_of(back)
    if parts is None:
        raise ValueError(f"it was not stored as a {type(back).__name__}")
    for label in patch["parts"].keys() & parts.keys():
        parts[label] = mend(parts[label], patch["parts"][label], classes)
    if type(back) is dict:
        return dict(zip(back, parts.values(), strict=True))
    if type(back) in (list, tuple):
        return type(back)(parts.values())
    return fill(back, parts)


def _alike(value: Any, back: Any, classes: Classes) -> bool:
    """Whether two values of one class, which `parts_of` does not open, behave alike."""
    kind: Any = type(value)
    if kind is float:
        return repr(value) == repr(back)
    try:
        return dumps(flatten(value, classes)) == dumps(flatten(back, classes))
    except Unstorable:
        if isinstance(value, datetime | time):
            raise
        if isinstance(value, defaultdict) and value.default_factory is not back.default_factory:
            raise
        if kind.__eq__ is object.__eq__ and getattr(value, "__dict__", None):
            return difference(vars(value), vars(back), classes) is None
        return bool(value == back)
