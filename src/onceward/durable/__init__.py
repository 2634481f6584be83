"""`@durable` and `@durable.tool`: journaling for agents that were written for other libraries."""

import sys
from types import ModuleType
from typing import Any


class _Package(ModuleType):
    """Importing this package binds `onceward.durable` to it, so it has to act as the decorator."""

    def __call__(self, *function: Any, **options: Any) -> Any:
        from onceward.durable.decorators import durable

        return durable(*function, **options)

    @property
    def tool(self) -> Any:
        from onceward.durable.decorators import durable

        return durable.tool

    @property
    def tools(self) -> Any:
        from onceward.durable.decorators import durable

        return durable.tools

    @property
    def durable(self) -> ModuleType:
        return self


sys.modules[__name__].__class__ = _Package
