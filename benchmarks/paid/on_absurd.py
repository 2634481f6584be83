"""Absurd on PostgreSQL, with a child task per item."""

import asyncio
from functools import partial

import psycopg
from absurd_sdk import AsyncAbsurd
from absurdctl import BUNDLED_SCHEMA_SQL

from benchmarks.paid import job

CLAIM_SECONDS = 15


async def check(item, ctx):
    name, text = item
    review = await ctx.step("review", partial(job.ask, job.review_prompt(name, text)))
    return await ctx.step("verify", partial(job.ask, job.verify_prompt(name, review)))


async def keyed(event, url):
    """Idempotency keys are made from each child's inputs. Failed children are retried in place."""
    if event == "first":
        with psycopg.connect(url, autocommit=True) as db:
            db.execute(BUNDLED_SCHEMA_SQL.encode())
    audits, items = AsyncAbsurd(url, "audits"), AsyncAbsurd(url, "items")

    async def spawn_children():
        files = [(name, job.read(name)) for name in job.file_names()]
        spawn = partial(items.spawn, "check", max_attempts=2)
        return [
            str((await spawn(f, idempotency_key=job.fingerprint(*f)))["task_id"]) for f in files
        ]

    @audits.register_task("audit")
    async def audit(_, ctx):
        children = await ctx.step("spawn", spawn_children)
        outcomes = [await ctx.await_task_result(child, "items") for child in children]
        if any(outcome.state != "completed" for outcome in outcomes):
            raise RuntimeError("An item failed.")
        prompt = job.summary_prompt(job.wording(), [outcome.result for outcome in outcomes])
        return await ctx.step("summary", partial(job.ask, prompt))

    items.register_task("check")(check)
    for app in (audits, items):
        await app.create_queue()
    if event != "killed":
        # Before any worker starts, since a worker takes no more until its batch is done.
        for child in await spawn_children():
            if (await items.fetch_task_result(child)).state == "failed":
                await items.retry_task(child)
    key = "first" if event == "killed" else event
    run = await audits.spawn("audit", None, max_attempts=2, idempotency_key=key)
    workers = [app.start_worker(None, CLAIM_SECONDS, concurrency=32) for app in (audits, items)]
    working = asyncio.gather(*workers)
    outcome = await audits.await_task_result(run["task_id"])
    assert outcome.state == "completed" and not working.done(), outcome
    return outcome.result
