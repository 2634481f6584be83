"""A step's options and its function, apart from any journal."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import time
import warnings
from collections.abc import Awaitable, Callable
from typing import Any, Never, cast, get_args

from onceward.calls.callbacks import Callback
from onceward.calls.functions import Subject
from onceward.errors import OncewardError, suggest
from onceward.execution.context import CallContext
from onceward.execution.threads import Thread
from onceward.records import Effect
from onceward.replay.loop import in_workflow
from onceward.values import format1
from onceward.values.callables import name_of
from onceward.values.contents import Contents
from onceward.values.http_errors import read_urllib_body
from onceward.values.keys import describe, digest
from onceward.values.signatures import Signature

Approval = bool | Callable[..., bool]
_OPTIONS = ("effect", "approval", "once_per", "retries", "timeout", "concurrency", "rate", "name")


class PlainStep(Subject):
    effect: Effect
    is_users = True
    """False for a toolset's tool, whose records no upgrade of Onceward should make stale."""
    may_look = False
    """Whether a model may use it to look at the world although it is no read, as with a shell."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        effect: Effect = "once",
        approval: Approval = False,
        once_per: Callable[..., Any] | None = None,
        retries: int = 0,
        timeout: float | None = None,
        concurrency: int | None = None,
        rate: float | None = None,
        name: str | None = None,
        **unknown: Never,
    ) -> None:
        for option in unknown:
            hint = suggest(option, _OPTIONS) or f" It takes {', '.join(_OPTIONS)}."
            raise OncewardError("step.invalid", f"A step or tool has no option {option!r}.{hint}")
        if not (callable(function) or isinstance(function, classmethod)):
            raise OncewardError("step.invalid", 'Give options by name, as in @step(effect="read").')
        functools.update_wrapper(cast(Any, self), function, updated=())
        self.function = function
        self.name: str = name or name_of(function)
        self._format1_name = name or getattr(function, "__name__", type(function).__name__)
        if effect not in get_args(Effect):
            raise OncewardError(
                "step.invalid",
                f"The effect of {self.name} is {effect!r}; "
                "use 'pure', 'read', 'idempotent' or 'once'."
                + suggest(str(effect), get_args(Effect)),
            )
        if not isinstance(retries, int) or retries < 0:
            raise OncewardError(
                "step.invalid", f"The retries of {self.name} are {retries!r}; use 0 or more."
            )
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise OncewardError(
                "step.invalid",
                f"The timeout of {self.name} is {timeout!r}; use a number of seconds over 0.",
            )
        if concurrency is not None and not (type(concurrency) is int and concurrency > 0):
            raise OncewardError(
                "step.invalid", f"The concurrency of {self.name} is {concurrency!r}; use 1 or more."
            )
        if rate is not None and not (type(rate) in (int, float) and 0 < rate < math.inf):
            raise OncewardError(
                "step.invalid",
                f"The rate of {self.name} is {rate!r}; use a number of calls a second, over 0.",
            )
        self.concurrency, self.rate = concurrency, rate
        if retries and effect == "once":
            warnings.warn(
                f"{self.name} is never retried, because its effect is 'once'. "
                "Declare it 'read' or 'idempotent' if running it again is safe.",
                stacklevel=3,
            )
        self.effect, self.approval, self.timeout = effect, approval, timeout
        self.retries = 0 if effect == "once" else retries
        self.signature = Signature(function, self.name)
        self._check_types()
        self.needs_admission = bool(concurrency or rate) or not self.signature.is_async
        if once_per is not None and effect != "once":
            raise OncewardError(
                "step.invalid", f"{self.name} has once_per, so its effect must be 'once'."
            )
        names = [name for name in self.signature.parameters if name not in ("self", "cls")]
        self._predicate = self.once_per = None
        if callable(approval):
            self._predicate = Callback(approval, f"The approval of {self.name}", names)
        if once_per is not None:
            self.once_per = Callback(once_per, f"The once_per of {self.name}", names)
        self.defined_at, self.is_closure = time.time(), in_workflow()

    def _check_types(self) -> None:
        self.signature.check_early(arguments=False, result=True)

    async def provide(self, context: CallContext) -> dict[str, Any]:
        """The values of its `Depends` parameters."""
        needs = self.signature.dependencies.items()
        return {name: await context.provide(dependency.provider) for name, dependency in needs}

    def invoke(self, arguments: dict[str, Any], thread: Thread | None) -> Awaitable[Any]:
        """Run the function: on `thread`, unless it is async."""
        if thread is None:
            running: Awaitable[Any] = self.signature.call(arguments)
            return running
        return self._invoke_on(thread, arguments)

    async def _invoke_on(self, thread: Thread, arguments: dict[str, Any]) -> Any:
        value = await thread.run(self._invoke_sync, arguments)
        return await value if inspect.isawaitable(value) else value

    def _invoke_sync(self, arguments: dict[str, Any]) -> Any:
        try:
            return self.signature.call(arguments)
        except StopIteration as error:  # a future cannot hold one
            raise RuntimeError(f"{self.name} raised StopIteration") from error
        except OSError as error:
            read_urllib_body(error)
            raise

    def asks_approval(self, arguments: dict[str, Any]) -> bool:
        """Only `False` from a predicate lets a call through."""
        if self._predicate is None:
            return bool(self.approval)
        return self._predicate(self.signature.with_defaults(arguments)) is not False

    def key_of(self, arguments: dict[str, Any]) -> str:
        """A hash of the call's `once_per` key."""
        assert self.once_per
        key, what = (
            self.once_per(self.signature.with_defaults(arguments)),
            f"The once_per key of {self.name}",
        )
        if key is None:
            raise OncewardError("step.invalid", f"{what} is None. Return what names the effect.")
        secrets: list[str] = []
        return digest(describe(key, [], what, secrets=secrets), secrets)

    @functools.cached_property
    def approval_identity(self) -> object:
        return approval_identity(self.approval), Contents("").of(self.approval)

    @property
    def object_id(self) -> tuple[int, ...]:
        """The same for each step that one method and one instance make."""
        method = self.function
        return (
            (id(method.__func__), id(method.__self__)) if inspect.ismethod(method) else (id(self),)
        )

    @functools.cached_property
    def format_1_code(self) -> str:
        return format1.fingerprint(self.function)

    @property
    def result_classes(self) -> set[str]:
        """The names of the classes that its results are made of."""
        schema = self.schemas()[1] or {}
        return {schema.get("title", ""), *schema.get("$defs", ())}

    def schemas(self) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """A type that has no schema is checked when a decision is used."""
        arguments = result = None
        with contextlib.suppress(OncewardError):
            arguments = self.signature.schema
        with contextlib.suppress(OncewardError):
            result = self.signature.result.schema
        return arguments, result

    def accept_edits(self, edits: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """A person's edits, in their stored form and as values. Raises `ValueError`."""
        stored = self.signature.accept(edits)
        return stored, self.signature.restore(stored, partial=True)

    def decode_arguments(self, data: Any) -> dict[str, Any]:
        return self.signature.decode(data)


def approval_identity(approval: Approval) -> bool | str:
    """What tells one `approval` option from another in any process."""
    return format1.fingerprint(approval) if callable(approval) else approval
