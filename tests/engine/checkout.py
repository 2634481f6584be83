"""The workflow that the tests of journals, gates and leases share."""

from onceward import step, workflow


def paying(world, hold=None):
    """A workflow that sends, waits for an approval and pays. `hold` keeps it from ending."""

    @step(effect="read")
    async def linger() -> None:
        world.log.append("linger")
        await hold.wait()

    @workflow
    async def checkout(ctx) -> str:
        await world.send("hello")
        paid = await world.pay(5)
        if hold:
            await linger()
        return paid

    return checkout()


async def lease_of(engine, run):
    return await engine.launcher.lease(run.line)
