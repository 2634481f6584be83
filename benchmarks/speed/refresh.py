"""Build a pipeline over many documents, and refresh it after 1% of them changed.

    python -m benchmarks.speed.refresh SUBJECT DOCUMENTS FIRST_NIGHT LAST_NIGHT

Night 0 is the first build. Each document goes through two model calls that answer at once with
1 KB. The store is in the working directory. The answer is the last night's time for each document,
with opening and closing the store, and without imports.
"""

import asyncio
import json
import os
import sys
from collections import deque
from pathlib import Path
from time import perf_counter

from benchmarks.texts import make_texts

STORE = Path("store")


class Job:
    """The documents as they are tonight, and a model that counts what it is asked."""

    def __init__(self, count):
        self.originals = make_texts(count)
        self.documents, self.requests = {}, 0

    def begin(self, night):
        """Change another hundredth of the documents. Returns how many now need work."""
        before, self.requests = self.documents_of(night - 1), 0
        self.documents = self.documents_of(night)
        return sum(night == 0 or before[name] != text for name, text in self.documents.items())

    def documents_of(self, night):
        return {
            f"d{index}": f"{text} changed" if index % 100 < night else text
            for index, text in enumerate(self.originals)
        }

    def ask(self, prompt):
        self.requests += 1
        return prompt[::-1]


def with_onceward(job):
    from onceward import Context, Engine, step, workflow
    from onceward.testing.scripted import ScriptedModel, prompt_of

    @step(effect="read")
    async def read(name: str) -> str:
        return job.documents[name]

    @workflow(key="refresh")
    async def pipeline(ctx: Context, count: int) -> int:
        async def process(name: str) -> str:
            extracted = await ctx.agent(await read(name))
            return (await ctx.agent(extracted.output)).output

        return len(await ctx.map(process, [f"d{index}" for index in range(count)]))

    model = ScriptedModel(lambda request: job.ask(prompt_of(request)))
    model.requests = deque(maxlen=0)

    async def update():
        async with Engine(STORE / "store.db", model=model) as engine:
            if earlier := await engine.runs(limit=1):
                run = await engine.resume(earlier[0], recheck=True)
            else:
                run = await engine.run(pipeline(len(job.documents)))
        assert run.output == len(job.documents), run.error

    return lambda: asyncio.run(update())


def with_cocoindex(job):
    os.environ["COCOINDEX_DB"] = str(STORE)
    import cocoindex as coco

    @coco.fn(memo=True)
    async def process(text: str) -> str:
        return job.ask(job.ask(text))

    @coco.fn
    async def pipeline() -> None:
        await coco.mount_each(process, job.documents.items())

    return coco.App("refresh", pipeline).update_blocking


def main(subject, count, first_night, last_night):
    STORE.mkdir(exist_ok=True)
    job = Job(count)
    update = {"onceward": with_onceward, "cocoindex": with_cocoindex}[subject](job)
    for night in range(first_night, last_night + 1):
        changed, start = job.begin(night), perf_counter()
        update()
        seconds = perf_counter() - start
        assert job.requests == 2 * changed, f"{job.requests} requests for {changed} documents"
    # CocoIndex's file is sparse, so the blocks in use are counted.
    stored = sum(file.stat().st_blocks * 512 for file in STORE.rglob("*"))
    print(json.dumps({"value": seconds / count * 1e6, "megabytes": stored / 1e6}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
