from pathlib import Path

from pydantic import BaseModel

from onceward import Context, Engine, step, tool, workflow


class Review(BaseModel):
    problems: list[str]


@step(effect="read")
def sources(folder: str) -> list[str]:
    return sorted(map(str, Path(folder).glob("*.py")))


@tool(effect="read")
def read_file(path: str) -> str:
    """Return a file's text."""
    return Path(path).read_text()


@tool(approval=True)
async def open_ticket(title: str) -> str:
    """File a ticket."""
    ...  # noqa: PIE790


@workflow
async def audit(ctx: Context, folder: str) -> str:
    async def review(path: str) -> Review:
        result = await ctx.agent(f"Review {path}", tools=[read_file], output=Review, label=path)
        return result.output

    reviews = await ctx.map(review, await sources(folder))
    return (await ctx.agent(f"File tickets for {reviews}", tools=[open_ticket])).output


async def main() -> None:
    async with Engine("sqlite:///runs.db", model="openai:gpt-5") as engine:
        run = await engine.run(audit("src"))
        while approvals := [gate for gate in run.gates if gate.kind == "approval"]:
            for gate in approvals:
                await engine.approve(gate.id)
            run = await engine.resume(run)
        print(run.status, run.output, run.usage)


if __name__ == "__main__":
    import asyncio

    asyncio.run(main())
