# What a script is type-checked against. prelude.py implements it.
import datetime
from collections.abc import Callable, Iterable, Sequence
from typing import Any

TaskFailed = RuntimeError
Denied = PermissionError

class TaskResult:
    output: Any
    task_id: str
    session_id: str
    usage: dict[str, Any]

class Phase:
    def __enter__(self) -> None: ...
    def __exit__(self, *details: object) -> None: ...

class Context:
    async def agent(
        self,
        prompt: str,
        *,
        agent: str | None = None,
        instructions: str | None = None,
        model: str | None = None,
        tools: Sequence[str] | None = None,
        output: dict[str, Any] | type | None = None,
        label: str | None = None,
        max_turns: int | None = None,
        timeout: float | None = None,
    ) -> TaskResult: ...
    async def map(
        self,
        fn: Callable[[Any], Any],
        items: Iterable[Any],
        *,
        key: Callable[[Any], Any] | None = None,
        limit: int | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]: ...
    async def pipeline(
        self,
        items: Iterable[Any],
        *stages: Callable[[Any], Any],
        key: Callable[[Any], Any] | None = None,
        limit: int | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]: ...
    async def parallel(
        self, *branches: Any, limit: int | None = None, return_exceptions: bool = False
    ) -> list[Any]: ...
    async def tool(self, name: str, /, **arguments: Any) -> Any: ...
    async def workflow(
        self, name: str, args: dict[str, Any] | None = None, *, key: Any = None
    ) -> Any: ...
    async def ask(
        self,
        question: str,
        *,
        answer: dict[str, Any] | type | None = None,
        timeout: float | None = None,
    ) -> Any: ...
    async def budget(self) -> dict[str, Any]: ...
    async def now(self) -> datetime.datetime: ...
    async def uuid(self, key: Any = None) -> str: ...
    async def random(self, key: Any = None) -> float: ...
    def phase(self, name: str) -> Phase: ...
    def log(self, text: object) -> None: ...

ctx: Context
args: dict[str, Any]
