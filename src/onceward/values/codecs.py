"""Users' values as JSON: each comes back behaving as the original does, or is refused by name.

A value is stored as the JSON that pydantic writes for its annotation. Where reading that JSON would
give something else, the stored form is `{"$onceward": patch, "json": data}`. Use `plain` to get the
JSON alone, for showing or hashing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import inspect
import marshal
import math
import sys
import typing
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from onceward.errors import OncewardError
from onceward.jsontext import dumps, loads
from onceward.values.flattening import Classes, Unstorable
from onceward.values.keys import ATOMS
from onceward.values.patches import Patch, difference, mend, replacement

if TYPE_CHECKING:
    from onceward.values.adapters import Adapter

_PATCH = "$onceward"
_JSON_TYPES = (*ATOMS, float, list, dict)
_NOT_JSON = object()


def patched(data: Any, patch: Patch | None = None) -> Any:
    """The stored form of JSON data. Data that happens to look patched is wrapped too."""
    return {_PATCH: patch, "json": data} if patch or _is_patched(data) else data


def plain(stored: Any) -> Any:
    """The JSON of a stored value, without its patch."""
    return stored["json"] if _is_patched(stored) else stored


def plain_arguments(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: plain(item) for name, item in stored.items()}


def _is_patched(stored: Any) -> bool:
    return type(stored) is dict and _PATCH in stored and "json" in stored


class Codec:
    """Converts between the values of one annotation and JSON data.

    `encode` and `decode` are for the journal. `parse` takes what a model or a person wrote, and
    `show` writes for them. Plain data needs no pydantic, whose import would double the time to a
    first step.
    """

    def __init__(self, annotation: Any) -> None:
        self.annotation = type(None) if annotation is None else annotation
        self._untyped = annotation is Any or annotation is object
        self.is_plain = self._untyped or any(self.annotation is kind for kind in _JSON_TYPES)
        """Whether its values are JSON data that no code of the user's validates."""
        self._atoms = {kind for kind in ATOMS if self._untyped or kind is self.annotation}
        """The types whose values are stored as they are."""

    @cached_property
    def _adapter(self) -> Adapter:
        from pydantic import PydanticUndefinedAnnotation, PydanticUserError

        from onceward.values.adapters import Adapter

        try:
            return Adapter(Any if self._untyped else self.annotation)
        except PydanticUndefinedAnnotation as error:
            problem = f"it names {error.name}, which is not defined. Import that at run time."
        except PydanticUserError as error:
            opaque = _opaque_class(self.annotation, set())
            problem = (
                f"{opaque.__name__} is not data. Make it a dataclass or a pydantic model, or use "
                "the data that it holds."
                if opaque
                else error.message.partition("\n")[0]
            )
        raise OncewardError("value.unsupported_type", f"{self.name} cannot be stored: {problem}")

    @property
    def name(self) -> str:
        return inspect.formatannotation(self.annotation)

    def check(self) -> None:
        """Refuse a type that cannot be stored, before any value of it is made."""
        if not self.is_plain:
            self._adapter  # noqa: B018

    def check_early(self) -> None:
        """Like `check`, for the time of a definition: pydantic is only asked about a doubt."""
        if _opaque_class(self.annotation, set()):
            self.check()

    @property
    def generates(self) -> bool:
        """Whether parsing the same data twice can give different values, such as new ids."""
        return not self.is_plain and bool(self._adapter.generated_fields)

    def _fits_as_it_is(self, value: Any) -> bool:
        if self.is_plain and type(value) is self.annotation:
            return type(value) is not float or math.isfinite(value)
        return self._untyped

    @cached_property
    def _own_classes(self) -> Classes:
        """A name that two of the annotation's classes share stands for neither."""
        classes = () if self.is_plain else set(self._adapter.classes)
        names = [cls.__qualname__ for cls in classes]
        return {cls.__qualname__: cls for cls in classes if names.count(cls.__qualname__) == 1}

    def _classes(self) -> Classes:
        """A copy, so that a class which is looked up is not remembered past one value."""
        return self._own_classes.copy()

    def encode(self, value: Any, where: str) -> Any:
        """The stored form of `value`. `where` names it in a refusal."""
        if type(value) in self._atoms:
            return value
        if self._fits_as_it_is(value) and (data := _json_copy(value)) is not _NOT_JSON:
            return patched(data)
        self.check()
        try:
            data, patch = self._encode(value)
        except Unstorable as error:
            kind = type(error.part).__name__
            problem = f"{error.path} is a {kind}" if error.path else f"it holds a {kind}"
            problem += f", which cannot be stored. {error.cure or _cure(error.part)}"
        except RecursionError:
            problem = "it contains itself, or is nested too deep. Use ids in place of references"
        except (ValueError, TypeError) as error:
            problem = f"it is not a {self.name} ({summarise(error)}). {self._cure(value)}"
        else:
            return patched(data, patch)
        raise OncewardError(
            "value.refused", f"{where} ({type(value).__name__}) was refused: {problem}."
        )

    def _encode(self, value: Any) -> tuple[Any, Any]:
        try:
            data = self._dump(value)
            back = self.load(data)
        except Exception:
            # A serializer or a validator, which may be the user's, does not take this way back.
            self._adapter.check_strictly(value)
            whole = replacement(value, self._classes())
            return self.show(value), whole
        if _identical(value, data) and _identical(back, data):
            return data, None
        patch = difference(value, back, self._classes())
        if patch and not self._untyped:
            try:
                self._adapter.check_strictly(value)
            except ValueError:
                # `True` does for an `int`, since it is equal to one. The text "5" does not.
                if not _equal(value, back):
                    raise
        return data, patch

    def _dump(self, value: Any) -> Any:
        if not self._untyped:
            with contextlib.suppress(ValueError, TypeError):  # binary fields, or numpy's numbers
                return loads(dumps(self._adapter.dump(value)))
        return self.show(value)

    def _cure(self, value: Any) -> str:
        kind = type(value)
        if kind is not self.annotation and inspect.formatannotation(kind) == self.name:
            return f"{kind.__name__} was defined again, so define this function again too"
        return _cure(value, "Correct the value or the annotation")

    def decode(self, stored: Any) -> Any:
        """The value that `encode` was given. Raises `ValueError` when it no longer fits."""
        if type(stored) in self._atoms:
            return stored
        if not _is_patched(stored):
            return self.load(stored)
        patch, data = stored[_PATCH], stored["json"]
        if not patch:
            return self.load(data)
        value = mend(None if "is" in patch else self.load(data), patch, self._classes())
        if "is" in patch and not self._untyped:
            # The annotation may have been edited since.
            try:
                self._adapter.check_strictly(value)
            except ValueError:
                self.load(data)
        return value

    def load(self, data: Any) -> Any:
        """The value of JSON data, less any key that names no field."""
        return data if self._fits_as_it_is(data) else self._adapter.load(data)

    def parse(self, data: Any) -> Any:
        """The value of JSON from outside. Raises `ValueError`, or `UnknownKey` if that is why."""
        return data if self._fits_as_it_is(data) else self._adapter.parse(data)

    def pin(self, data: Any) -> Any:
        """The stored form of JSON that fits, with the defaults that parsing it generates now.

        `decode` then gives the same ids and times on every replay.
        """
        if not self.generates:
            return patched(data)
        fields = self._adapter.generated_fields
        return patched(data, difference(self.load(data), self.load(data), self._classes(), fields))

    def accept(self, given: Any) -> Any:
        """The stored form of what a person gave. Raises `ValueError` as `parse` does.

        `given` is stored data itself, and has a patch if it came as a Python value that needs one.
        """
        self.parse(plain(given))
        if _is_patched(given) and given[_PATCH]:
            values = self.decode(given), self.decode(given)
            if not (self.generates and difference(*values, self._classes(), ())):
                return given
        return self.pin(plain(given))

    def validate(self, value: Any) -> Any:
        """Check and convert a Python value. Raises `ValueError` when it does not fit."""
        return value if self._fits_as_it_is(value) else self._adapter.validate(value)

    def show(self, value: Any) -> Any:
        """JSON data for a model or a person to read, from a value of any type."""
        if self._fits_as_it_is(value) and (data := _json_copy(value)) is not _NOT_JSON:
            return data
        try:
            return self._adapter.show(value)
        except (OncewardError, ValueError, TypeError):
            if not self._untyped and not hasattr(type(value), "__pydantic_serializer__"):
                return codec_for(Any).show(value)
            if isinstance(value, dict):
                return {str(key): codec_for(Any).show(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [codec_for(Any).show(item) for item in value]
            raise

    @cached_property
    def schema(self) -> dict[str, Any]:
        """Its JSON Schema. It is part of the key of an agent's requests."""
        return self._schema(closed=False)

    @cached_property
    def closed_schema(self) -> dict[str, Any]:
        """The JSON Schema of what `parse` takes, which has no room for unknown keys."""
        return self._schema(closed=True)

    def _schema(self, *, closed: bool) -> dict[str, Any]:
        from pydantic import PydanticUserError

        try:
            return self._adapter.schema(closed=closed)
        except PydanticUserError as error:
            problem = error.message.partition("\n")[0]
            raise OncewardError(
                "value.unsupported_type",
                f"{self.name} cannot be written as JSON: {problem}. "
                "Use JSON types, a dataclass or a pydantic model.",
            ) from None


_cached_codec = lru_cache(maxsize=1024)(Codec)


def codec_for(annotation: Any) -> Codec:
    try:
        return _cached_codec(annotation)
    except TypeError:  # unhashable metadata in `Annotated`
        return Codec(annotation)


def summarise(error: BaseException) -> str:
    """A validation error on one line."""
    if not hasattr(error, "errors"):
        return str(error)
    lines = []
    for problem in error.errors()[:5]:
        path = ".".join(map(str, problem["loc"][1:]))
        lines.append(f"{path}: {problem['msg']}" if path else problem["msg"])
    return "; ".join(lines)


def _json_copy(value: Any) -> Any:
    """A copy of `value` if JSON gives it back exactly, or else `_NOT_JSON`."""
    if type(value) in ATOMS:
        return value
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if type(value) in _JSON_TYPES and _identical(value, data := loads(dumps(value))):
            return data
    return _NOT_JSON


def _identical(value: Any, data: Any) -> bool:
    """Whether `value` is exactly this JSON data. `marshal` tells types and order apart, quickly."""
    try:
        # Version 2 writes nothing about which objects are shared.
        return marshal.dumps(value, 2) == marshal.dumps(data, 2)
    except ValueError:
        return False


def _equal(value: Any, back: Any) -> bool:
    with contextlib.suppress(ValueError):  # an array compares by element
        return bool(value == back)
    return False


def _cure(value: Any, otherwise: str = "Use JSON data, a dataclass or a pydantic model") -> str:
    kind = type(value)
    if inspect.isawaitable(value):
        return "An await is missing"
    if kind.__name__ == "TaskResult" and kind.__module__.startswith("onceward."):
        return "Use its .output"
    if hasattr(kind, "get_secret_value"):
        return "The journal is not encrypted, so give a step its secrets through Depends"
    if hasattr(kind, "__get_pydantic_core_schema__") and not hasattr(kind, "model_fields"):
        return f"Name {kind.__name__} in the annotation"
    if hasattr(kind, "__next__"):
        return "Convert it with list()"
    if isinstance(value, Mapping) and kind is not dict:
        return "Convert it with dict()"
    if isinstance(value, datetime) and kind is not datetime:
        return "Convert it to a plain datetime"
    return otherwise


def _opaque_class(annotation: Any, seen: set[type]) -> type | None:
    """A class in an annotation that does not look like data. It is found without pydantic."""
    origin, inner = typing.get_origin(annotation), list(typing.get_args(annotation))
    if origin is typing.Literal:
        return None
    if origin is typing.Annotated:  # its metadata may teach pydantic the class
        return None
    if not origin and isinstance(annotation, type) and annotation not in seen:
        seen.add(annotation)
        if hasattr(annotation, "__pydantic_core_schema__"):
            return None
        if dataclasses.is_dataclass(annotation) or issubclass(annotation, tuple | dict):
            inner = list(inspect.get_annotations(annotation).values())
        elif not (
            annotation.__module__.partition(".")[0] in sys.stdlib_module_names
            or issubclass(annotation, enum.Enum)
            or hasattr(annotation, "__get_pydantic_core_schema__")
        ):
            return annotation
    return next(filter(None, (_opaque_class(item, seen) for item in inner)), None)
