"""What a framework provides to be measured, and the work that its steps do."""

import asyncio
import itertools
from contextlib import AsyncExitStack
from time import monotonic

STEPS_PER_RUN = 10


class PlannedFailure(Exception):
    """Fails a run after its last step, so that it can be resumed."""


class Probe:
    """Counts and times from inside the user's code, so no framework reports on itself."""

    texts = ()
    executed = 0
    started = reached = 0.0
    fail = False

    def work(self, index):
        self.executed += 1
        return self.texts[index]

    def reach(self):
        self.reached = monotonic()
        if self.fail:
            raise PlannedFailure


probe = Probe()


class Subject:
    """A subclass has `open(agentic)`, and those of these that its workloads need:

    sequence(count), fan_out(count)       run a workflow of that many steps to its end
    failed_sequence(count), resume(run)   leave a failed run; take it to its end
    park(index), decide(run)              leave a run waiting for a person; answer and finish it
    converse(turns)                       run an agent whose model calls one tool that many times
    """

    def __init__(self, url, variant):
        self.url, self.variant = url, variant
        self.is_postgres = url.startswith("postgres")
        self.path = url.removeprefix("sqlite:///")
        self.keep = AsyncExitStack().enter_async_context
        self.ids = (f"run{number}" for number in itertools.count())

    def stop(self):
        """End any process that `open` started."""

    async def many(self, runs):
        await asyncio.gather(*(self.sequence(STEPS_PER_RUN) for _ in range(runs)))
