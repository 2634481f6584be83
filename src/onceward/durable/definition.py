"""`@durable`: a function that a workflow can call, and that an engine can run as one."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, Generic, ParamSpec, TypeVar

from msgspec.structs import replace

from onceward.calls.functions import exact_arguments
from onceward.definitions.registry import DEFINITIONS, Definition, Origin
from onceward.durable.function import FunctionRun
from onceward.durable.patches import watch_functions, watch_mcp
from onceward.durable.records import RETURNED
from onceward.errors import OncewardError
from onceward.execution.context import Call, CallContext
from onceward.journal.entries import IndexedRecord
from onceward.journal.runs import RunRow
from onceward.jsontext import dumps
from onceward.replay.branches import Branch
from onceward.replay.calls import CALL_SITE, here
from onceward.replay.loop import in_workflow
from onceward.values.keys import describe, digest
from onceward.values.signatures import Signature
from onceward.workflows.branches import run_branches
from onceward.workflows.definition import Workflow
from onceward.workflows.programs import Invocation

P = ParamSpec("P")
T = TypeVar("T")
_OF_FUNCTIONS = ("__code__", "__defaults__", "__kwdefaults__", "__globals__")


class Durable(Workflow[P, T], Generic[P, T]):
    """Outside a workflow's body, calling it calls the function."""

    def __init__(
        self,
        function: Callable[P, Any],
        name: str | None = None,
        key: str | None = None,
        allow: Iterable[str] = (),
    ) -> None:
        self._allowed = frozenset([allow] if isinstance(allow, str) else allow)
        if not callable(function) or not all(isinstance(x, str) for x in self._allowed):
            raise OncewardError(
                "workflow.invalid", 'Give options by name, as in @durable(allow=["a_tool"]).'
            )
        super().__init__(function, name, key)  # type: ignore[arg-type]
        # With these, `inspect` takes it for a function, as web frameworks need.
        vars(self).update({x: getattr(function, x) for x in _OF_FUNCTIONS if hasattr(function, x)})
        watch_mcp()

    def _signature_of(self, function: Any) -> Signature:
        signature = Signature(function, self.name)
        signature.check_early(arguments=False, result=True)
        return signature

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        bound = copy.copy(self)
        method = bound.function = self.function.__get__(instance, owner)
        vars(bound)["__wrapped__"], bound.definition = method, None
        bound.signature = self.signature.of_method(method)
        return bound

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        function: Any = self.function
        if in_workflow():
            values = self.signature.bind(args, kwargs)
            return _Awaitable(self, args, kwargs, lambda: self._call(values))
        if self.signature.is_async:
            return _Awaitable(self, args, kwargs, lambda: function(*args, **kwargs))
        return function(*args, **kwargs)

    def bind(self, *args: P.args, **kwargs: P.kwargs) -> Invocation[T]:
        """For `Engine.run` and `Engine.start`. Nothing runs."""
        return super().__call__(*args, **kwargs)

    def identify(self, run: RunRow) -> None:
        if self.definition is None:  # It is bound to an object, which only this process has.
            definition = Definition(self, "workflow", self.name, Origin(self.file, None))
            self.definition = DEFINITIONS.add(definition)
        super().identify(run)

    def __repr__(self) -> str:
        return f"<durable {self.name}>"

    async def _call(self, values: dict[str, Any]) -> Any:
        types: list[str] = []
        shown = describe(values, types, f"An argument of {self.name}")
        data = await self._in_branch(digest(self.name, shown, types), copy.deepcopy(values))
        return self.output_of(data)

    async def _body(self, values: dict[str, Any]) -> Any:
        return await self._in_branch(self.name, values)

    async def _in_branch(self, name: str, values: dict[str, Any]) -> Any:
        watch_functions()
        [data] = await run_branches([f"durable {name}"], lambda _: self._enter(values))
        return data

    async def _enter(self, values: dict[str, Any]) -> Any:
        arguments, _ = exact_arguments(values, plain=False)
        run, returned = FunctionRun(self.name, self._allowed, arguments), _Returned(self.name)
        branch = run.branch
        key = f"{branch.path}:{RETURNED}:0"
        if isinstance(record := run.records.put_back(key), IndexedRecord):
            # A recovery takes what this run has already been given, which may never come again.
            run.records.take_all()
            returned.inputs = record.inputs
            _Returned.restore(branch, record.inputs)
        else:
            call = functools.partial(self.signature.call, values)
            try:
                value = await run.run(call, self.signature.is_async)
                returned.value = self.signature.result.encode(value, f"The result of {self.name}")
            except Exception as error:
                returned.error = error
            returned.inputs = _Returned.summary(branch)
        CALL_SITE.set(replace(here(), task=run.site.task))  # It is shown with its requests.
        return await returned.run()


class _Returned(Call):
    """What a function returned or raised. Its `inputs` hold what its tools added to the branch."""

    kind = "value"
    effect = "pure"
    spec = RETURNED
    needs_slot = False
    value: Any = None
    error: Exception | None = None

    def __init__(self, name: str) -> None:
        self.name, self.arguments = name, {}

    @staticmethod
    def summary(branch: Branch) -> str:
        return f"{branch.history} {branch.effects} {branch.reads} {branch.failures}"

    @staticmethod
    def restore(branch: Branch, summary: str) -> None:
        branch.history, branch.effects, branch.reads, branch.failures = map(int, summary.split())

    async def perform(self, context: CallContext) -> Any:
        context.record.why = ""  # Its requests and tools say why they ran.
        if self.error:
            raise self.error
        return self.value

    def outdates(self, record: IndexedRecord) -> str:
        if record.error or self.error:
            return "it fails now" if self.error else "it failed before"
        same = (record.inputs, dumps(record.value)) == (self.inputs, dumps(self.value))
        return "" if same else "it returns something else, or after other calls"


class _Awaitable(Invocation[Any], Coroutine[Any, Any, Any]):
    """The call of a `@durable` function: a coroutine that an engine can run instead."""

    def __init__(self, program: Durable[..., Any], args: Any, kwargs: Any, start: Any) -> None:
        self.program, self._start = program, start
        self._bind = functools.cache(lambda: program.bind(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        """Its `arguments` and `source`, which need not be data unless an engine asks for them."""
        return getattr(self._bind() if name in Invocation.__slots__ else self._coroutine, name)

    @functools.cached_property
    def _coroutine(self) -> Coroutine[Any, Any, Any]:
        return self._start()  # type: ignore[no-any-return]

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()
