"""Onceward: `ctx.map`, and the same `resume` whatever happened."""

from benchmarks.paid import job
from onceward import Context, Engine, step, workflow


@step(effect="read")
def read(name: str) -> str:
    return job.read(name)


WORDING = job.wording()


@workflow
async def audit(ctx: Context, names: list[str]) -> str:
    async def check(name: str) -> str:
        review = await ctx.agent(job.review_prompt(name, await read(name)))
        return (await ctx.agent(job.verify_prompt(name, review.output))).output

    verdicts = await ctx.map(check, names)
    return (await ctx.agent(job.summary_prompt(WORDING, verdicts))).output


async def resume(event, url):
    async with Engine(url) as engine:
        if event == "first":
            run = await engine.run(audit(job.file_names()))
        else:
            [run] = await engine.runs()
            args = {"names": job.file_names()}
            run = await engine.resume(run, args=args, recheck=event == "changed")
    assert run.status == "completed", run.error
    return run.output
