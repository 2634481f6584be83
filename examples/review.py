"""Review a repository, and after a commit pay only for the files that changed.

onceward run examples/review.py --args '{"repo": "."}'
onceward resume RUN --recheck
"""

import subprocess
from pathlib import Path

from pydantic import BaseModel

from onceward import Agent, Context, step, workflow


class Review(BaseModel):
    problems: list[str]


reviewer = Agent("reviewer", instructions="List real bugs only, one line each.", output=Review)


@step(effect="read")
def tracked(repo: str, pattern: str) -> list[str]:
    names = subprocess.check_output(["git", "-C", repo, "ls-files", "-z", "--", pattern], text=True)
    return names.split("\0")[:-1]


@step(effect="read")
def read(repo: str, name: str) -> str:
    return Path(repo, name).read_text(encoding="utf-8-sig")


@workflow
async def review(ctx: Context, repo: str, pattern: str = "*.py") -> dict[str, list[str]]:
    async def one(name: str) -> list[str]:
        result = await ctx.agent(reviewer, f"{name}:\n\n{await read(repo, name)}", label=name)
        return result.output.problems

    names = await tracked(repo, pattern)
    return dict(zip(names, await ctx.map(one, names), strict=True))
