"""A research team answers a question about a git repository, with tools from two MCP servers.

pip install mcp-server-git
npm install --global @modelcontextprotocol/server-filesystem
ONCEWARD_MODEL=openai:gpt-5 python examples/research.py "How are errors reported?" REPOSITORY
"""

import asyncio
import os
import sys

from pydantic import BaseModel, Field

from onceward import Agent, Context, Engine, workflow
from onceward.toolsets import MCP


class Plan(BaseModel):
    questions: list[str] = Field(min_length=1, max_length=5)


planner = Agent("planner", instructions="Split a question into independent parts.", output=Plan)
writer = Agent("writer", instructions="Answer from the findings alone, and keep their citations.")


@workflow
async def research(ctx: Context, question: str, repository: str = ".") -> str:
    folder = os.path.abspath(repository)
    researcher = Agent(
        "researcher",
        instructions=f"Study the repository at {folder}. Cite a file or a commit for each claim.",
        tools=[
            MCP(["mcp-server-filesystem", folder], read_only=True),
            MCP(["mcp-server-git", "--repository", folder], read_only=True),
        ],
    )

    async def study(part: str) -> str:
        return f"## {part}\n{(await ctx.agent(researcher, part, label=part)).output}"

    plan = (await ctx.agent(planner, question)).output
    findings = await ctx.map(study, plan.questions)
    return (await ctx.agent(writer, "\n\n".join([question, *findings]))).output


async def main(*arguments: str) -> None:
    async with Engine() as engine:
        run = await engine.run(research(*arguments))
    if run.error:
        sys.exit(run.error.message)
    print(run.output)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
