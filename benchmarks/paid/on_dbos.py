"""DBOS on SQLite, with a child workflow per item."""

from contextlib import nullcontext

from dbos import DBOS, SetWorkflowID

from benchmarks.paid import job


@DBOS.step()
async def read_files():
    return {name: job.read(name) for name in job.file_names()}


@DBOS.step()
async def ask(prompt):
    return await job.ask(prompt)


@DBOS.workflow()
async def check(name, text):
    return await ask(job.verify_prompt(name, await ask(job.review_prompt(name, text))))


@DBOS.workflow()
async def audit(keyed):
    handles = []
    for name, text in (await read_files()).items():
        with SetWorkflowID(job.fingerprint(name, text)) if keyed else nullcontext():
            handles.append(await DBOS.start_workflow_async(check, name, text))
    verdicts = [await handle.get_result() for handle in handles]
    return await ask(job.summary_prompt(job.wording(), verdicts))


async def rewind_to_failure(run):
    steps = await DBOS.list_workflow_steps_async(run)
    at = next(step["function_id"] for step in steps if step["error"])
    return await (await DBOS.rewind_workflow_async(run, start_step=at)).get_result()


async def fork(event, url, keyed=False):
    """Recovery after a kill, a fork from the last step after an edit, a rewind after failures."""
    DBOS(config={"name": "peer", "system_database_url": url, "application_version": "1"})
    DBOS.launch()
    if event == "killed":
        return await (await DBOS.retrieve_workflow_async("first")).get_result()
    if event == "failed":
        for child in await DBOS.list_workflows_async(name="check"):
            try:
                await (await DBOS.retrieve_workflow_async(child.workflow_id)).get_result()
            except RuntimeError:
                await rewind_to_failure(child.workflow_id)
        return await rewind_to_failure("first")
    if event == "edited":
        last = (await DBOS.list_workflow_steps_async("first"))[-1]["function_id"]
        return await (await DBOS.fork_workflow_async("first", last)).get_result()
    with SetWorkflowID(event):
        return await audit(keyed)


async def keyed(event, url):
    """The same, with each child's id made from its inputs, so that a new run finds old children."""
    return await fork(event, url, keyed=True)
