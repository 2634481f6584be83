"""A function's parameters and result, typed by its annotations."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from onceward.errors import OncewardError, suggest
from onceward.values import callables
from onceward.values.codecs import Codec, codec_for, summarise
from onceward.values.parameters import Parameter, is_field
from onceward.values.schemas import object_schema

_Kind = inspect.Parameter
_NAMED = (_Kind.POSITIONAL_OR_KEYWORD, _Kind.KEYWORD_ONLY)


class Dependency:
    """The default of a parameter whose value comes from `provider`. `Depends` makes one."""

    def __init__(self, provider: Callable[..., Any]) -> None:
        self.provider = provider

    def __repr__(self) -> str:
        return f"Depends({getattr(self.provider, '__name__', type(self.provider).__name__)})"


class Signature:
    """A function's parameters and result, typed by its annotations.

    `parameters` are those that a caller can set. That leaves out `self`, what a partial has bound,
    and the `dependencies`. Arguments are passed around as one dict by parameter name, in which
    `*args` is a tuple and `**kwargs` is a dict.
    """

    _of_methods: Signature | None = None

    def __init__(self, function: Callable[..., Any], name: str = "", skip: int = 0) -> None:
        self._function, self._skip = function, skip
        self.name = name or callables.name_of(function)
        self.is_async = callables.is_async(function)
        signature, bound = callables.signature_of(function), callables.bound_keywords(function)
        declared = list(signature.parameters.values())[skip:]
        self.dependencies = {p.name: p.default for p in declared if type(p.default) is Dependency}
        self._declared = [p for p in declared if p.name in self.dependencies or p.name not in bound]
        self.parameters = {p.name: p for p in self._declared if p.name not in self.dependencies}
        self._signature = signature.replace(parameters=list(self.parameters.values()))
        self._by_name = all(p.kind in _NAMED for p in self._declared)
        self._by_place = all(p.kind is _Kind.POSITIONAL_OR_KEYWORD for p in self._declared)
        self._bound = bound - self.dependencies.keys()
        self._local_names = callables.enclosing_names(function)

    def of_method(self, method: Callable[..., Any]) -> Signature:
        """The signature of its function once that is bound to an object."""
        if self._of_methods is None:
            self._of_methods = first = Signature(method, self.name, self._skip)
            first._local_names = self._local_names
            # They are the same for every object, so they are worked out before it is copied.
            with contextlib.suppress(OncewardError):
                first.result, first._fields  # noqa: B018
            first._function = self._function  # It must not keep the object alive.
        made = copy.copy(self._of_methods)
        made._function = method
        return made

    @property
    def doc(self) -> str:
        return callables.doc_of(self._function)

    @property
    def hidden(self) -> set[str]:
        """The names that the function takes and no caller can set."""
        return self._keywords - self.parameters.keys()

    @cached_property
    def _keywords(self) -> set[str]:
        """The names that a key of `**kwargs` would collide with."""
        names = {p.name for p in self._declared if p.kind in _NAMED} | self._bound
        with contextlib.suppress(ValueError, TypeError):  # some built-in functions do not say
            written = callables.signature_of(callables.layers_of(self._function)[-1])
            names |= {p.name for p in written.parameters.values() if p.kind in _NAMED}
        return names | self.dependencies.keys()

    def annotation(self, name: str) -> Any:
        """The resolved annotation of a parameter, or of "return"."""
        parameter = self.parameters.get(name)
        raw = parameter.annotation if parameter else self._signature.return_annotation
        if raw is _Kind.empty:
            return Any
        # One name at a time, so that a `Context` imported only for type checkers does no harm.
        try:
            return callables.resolve(raw, self._function, self._local_names)
        except (NameError, AttributeError, TypeError, SyntaxError) as error:
            raise OncewardError(
                "value.unsupported_type",
                f"The annotation of {name!r} in {self.name}() cannot be resolved: {error}. "
                "Import or define the type at the top of the file, and not under TYPE_CHECKING.",
            ) from None

    @cached_property
    def result(self) -> Codec:
        return codec_for(self.annotation("return"))

    @cached_property
    def typed(self) -> dict[str, Parameter]:
        return {name: Parameter(p, self.annotation(name)) for name, p in self.parameters.items()}

    @cached_property
    def codecs(self) -> dict[str, Codec]:
        return {name: parameter.codec for name, parameter in self.typed.items()}

    @cached_property
    def _fields(self) -> dict[str, Parameter]:
        """The parameters that have a `Field`. A step's other annotations need not resolve."""
        found = {}
        for name, declared in self.parameters.items():
            hint = Any
            if is_field(declared.default) or not isinstance(declared.annotation, type):
                with contextlib.suppress(OncewardError):
                    hint = self.annotation(name)
            if (parameter := Parameter(declared, hint)).has_field:
                found[name] = parameter
        return found

    @cached_property
    def required(self) -> list[str]:
        return [
            name
            for name, declared in self.parameters.items()
            if self._fields.get(name, Parameter(declared, Any)).required
        ]

    def check_early(self, *, arguments: bool, result: bool) -> None:
        """Refuse at its definition a function whose arguments or result could never be stored."""
        written = callables.layers_of(self._function)
        outermost = next(filter(inspect.isfunction, written), None)
        if inspect.isgeneratorfunction(outermost) or inspect.isasyncgenfunction(outermost):
            raise OncewardError(
                "value.unsupported_type",
                f"{self.name}() yields, and only a whole result can be stored. Return a list.",
            )
        for name in [*self.parameters, "return"]:
            try:
                hint = self.annotation(name)
            except OncewardError:  # the type may be defined further down
                continue
            if any(type(note) is Dependency for note in getattr(hint, "__metadata__", ())):
                raise OncewardError(
                    "step.invalid",
                    f"{name!r} of {self.name}() has Depends in its annotation, where it would do "
                    f"nothing. Make it the default: {name}: TYPE = Depends(provider).",
                )
            if not (result if name == "return" else arguments) or name in ("self", "cls"):
                continue
            try:
                codec_for(hint).check_early()
            except OncewardError as error:
                cure = "" if name == "return" else " A client or a pool comes through Depends."
                message = f"{name!r} of {self.name}(): {error.message}{cure}"
                raise OncewardError(error.code, message) from None

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a Python call, by name. Raises `TypeError` like a call."""
        if self._by_place and not kwargs and len(args) == len(self.parameters):
            return dict(zip(self.parameters, args))  # noqa: B905  (`strict` doubles its cost)
        try:
            arguments = dict(self._signature.bind_partial(*args, **kwargs).arguments)
            for name in self.required:
                if name not in arguments:
                    raise TypeError(f"missing a required argument: {name!r}")
            self._check_keywords(arguments)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{self.name}(): {error}") from None
        return arguments

    def check_bounds(self, arguments: dict[str, Any]) -> None:
        """Refuse a Python call that breaks a bound which a `Field` sets."""
        for name, parameter in self._fields.items():
            if parameter.has_bounds and name in arguments:
                try:
                    self._convert(name, parameter.codec.validate, arguments[name])
                except ValueError as error:
                    raise OncewardError("value.refused", f"{self.name}(): {error}.") from None

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Check and convert the arguments of a Python call. Raises `ValueError`."""
        return {
            name: self._convert(name, self.codecs[name].validate, value)
            for name, value in arguments.items()
        }

    def decode(self, data: Any, *, partial: bool = False) -> dict[str, Any]:
        """Typed arguments from a JSON object that a model or a person wrote.

        Raises `ValueError`, naming the argument. With `partial`, required ones may be left out.
        """
        return self._check_keywords(self._from_json(data, Codec.parse, partial))

    def pin(self, data: Any) -> dict[str, Any]:
        """The stored form of JSON that `decode` takes, with every default that is generated now."""
        values = self.decode(data)
        given = zip(values, data.values(), strict=True)
        return {name: self.codecs[name].pin(item) for name, item in given} | self.generate(values)

    def accept(self, edits: dict[str, Any]) -> dict[str, Any]:
        """The stored form of a person's edits. Raises `ValueError` as `decode` does."""
        return self._from_json(edits, Codec.accept, partial=True)

    def encode(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as they are stored."""
        return {
            name: self.codecs[name].encode(value, f"Argument {name!r} of {self.name}")
            for name, value in arguments.items()
        }

    def restore(self, stored: Any, *, partial: bool = False) -> dict[str, Any]:
        """The arguments that `encode` was given. Raises `ValueError` if they no longer fit."""
        return self._check_keywords(self._from_json(stored, Codec.decode, partial))

    def _from_json(
        self, data: Any, read: Callable[[Codec, Any], Any], partial: bool
    ) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise ValueError("the arguments must be a JSON object")
        arguments = {}
        for key, item in data.items():
            name = key if key in self.parameters else self._aliases.get(key)
            if name is None:
                raise ValueError(f"there is no argument {key!r}.{suggest(key, self._aliases)}")
            if name in arguments:
                raise ValueError(f"argument {self.typed[name].alias!r} is given twice")
            arguments[name] = self._convert(key, read, self.codecs[name], item)
        for name in () if partial else self.required:
            if name not in arguments:
                raise ValueError(f"argument {self.typed[name].alias!r} is missing")
        return arguments

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {parameter.alias: name for name, parameter in self.typed.items()}

    @staticmethod
    def _convert(name: str, convert: Callable[..., Any], *given: Any) -> Any:
        try:
            return convert(*given)
        except ValueError as error:
            raise ValueError(f"argument {name!r}: {summarise(error)}") from None

    def _check_keywords(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A key of `**kwargs` must not replace an argument that was checked or is fixed."""
        if self._by_name or self._declared[-1].kind is not _Kind.VAR_KEYWORD:
            return arguments
        name = self._declared[-1].name
        for key in sorted(self._keywords.intersection(arguments.get(name, ()))):
            cure = "Give it as an argument of its own" if key in self.parameters else "It is fixed"
            raise ValueError(f"argument {name!r} cannot hold the key {key!r}. {cure}")
        return arguments

    @cached_property
    def generates(self) -> bool:
        """Whether decoding the same JSON twice can give different arguments."""
        return any(p.generates or p.codec.generates for p in self.typed.values())

    def omits_generated(self, arguments: dict[str, Any]) -> bool:
        """Whether the arguments leave out a parameter whose default may differ each time."""
        fields = self._fields
        return bool(fields) and any(p.generates and n not in arguments for n, p in fields.items())

    def generate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The stored form of a new default for each such parameter."""
        whole = self.with_defaults(arguments)
        return {
            name: parameter.codec.encode(whole[name], f"The default of {name!r} of {self.name}")
            for name, parameter in self._fields.items()
            if parameter.generates and name not in arguments
        }

    def with_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """`arguments`, and the default of each parameter that they leave out."""
        whole = dict(arguments)
        for name, declared in self.parameters.items():
            if name not in whole and name not in self.required:
                if name in self._fields:
                    whole[name] = self._fields[name].default(whole)
                elif declared.default is not declared.empty:
                    whole[name] = declared.default
        return whole

    def call(self, arguments: dict[str, Any], *first: Any) -> Any:
        """Call the function. `arguments` also holds the values of its dependencies."""
        for name in self._bound.intersection(arguments) if self._bound else ():
            raise TypeError(f"{self.name}(): argument {name!r} is fixed")
        if self._fields or not self._by_name:
            arguments = self.with_defaults(arguments)
        if self._by_name:
            return self._function(*first, **arguments)
        self._check_keywords(arguments)
        args, kwargs = list(first), dict[str, Any]()
        for parameter in self._declared:
            if parameter.name not in arguments:
                continue
            value = arguments[parameter.name]
            if parameter.kind is _Kind.VAR_POSITIONAL:
                args += value
            elif parameter.kind is _Kind.VAR_KEYWORD:
                kwargs |= value
            elif parameter.kind is _Kind.KEYWORD_ONLY:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        return self._function(*args, **kwargs)

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of its arguments as they are stored and shown to a person."""
        properties = {name: p.schema(closed=False) for name, p in self.typed.items()}
        return object_schema(properties, self.required)

    @cached_property
    def closed_schema(self) -> dict[str, Any]:
        """The JSON Schema of exactly what `decode` takes, by alias, for a model."""
        properties = {p.alias: p.schema(closed=True) for p in self.typed.values()}
        taken = sorted(self._keywords & self.parameters.keys())
        for name, declared in self.parameters.items():
            if declared.kind is _Kind.VAR_KEYWORD and taken:
                properties[name]["propertyNames"] = {"not": {"enum": taken}}
        return object_schema(properties, [self.typed[name].alias for name in self.required])
