"""What a test counts from outside the engine: model requests and effects."""

import asyncio
import random
from collections import Counter

from onceward import Engine, step, tool
from onceward.stores.memory import MemoryStore
from onceward.testing import CrashingStore, ScriptedModel, prompt_of


class World:
    """A model that echoes its prompt after a random delay, and steps that leave a log."""

    def __init__(self):
        self.log = []
        self.state = None
        self.failing = set()
        self.store = MemoryStore()
        self.model = ScriptedModel(self._reply)
        self.reply = lambda request: f"<{prompt_of(request)}>"
        self._random = random.Random(7)
        self._seen = 0

        @step(effect="idempotent")
        async def write(value: str) -> None:
            self.log.append(f"write {value}")
            self.state = value

        @step(effect="read")
        async def check() -> str:
            self.log.append("check")
            return f"checked {self.state}"

        @tool
        async def send(text: str) -> str:
            """Send a message."""
            self.log.append(f"send {text}")
            return f"sent {text}"

        @tool(approval=True)
        async def pay(amount: int) -> str:
            """Make a payment."""
            self.log.append(f"pay {amount}")
            return f"paid {amount}"

        self.write, self.check, self.send, self.pay = write, check, send, pay

    async def _reply(self, request):
        await asyncio.sleep(self._random.random() / 100)
        if prompt_of(request) in self.failing:
            raise RuntimeError("the model is down")
        return await _value_of(lambda: self.reply(request))

    def paid(self):
        """The prompts sent since this was last called."""
        fresh, self._seen = self.model.requests[self._seen :], len(self.model.requests)
        return Counter(map(prompt_of, fresh))

    def effects(self):
        fresh, self.log[:] = list(self.log), []
        return fresh

    def engine(self, crash_at=None, nth=1, **options):
        store = CrashingStore(self.store, crash_at, nth) if crash_at else self.store
        return Engine(store, model=self.model, **options)


async def until(condition):
    async with asyncio.timeout(20):
        while not await _value_of(condition):
            await asyncio.sleep(0.005)


async def _value_of(condition):
    value = condition()
    return await value if asyncio.iscoroutine(value) else value
