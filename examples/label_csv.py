"""Label every row of a CSV file under a budget. The `label` column is model-labelled.

    onceward run examples/label_csv.py --budget-usd 5 \\
        --args '{"source": "tickets.csv", "target": "labelled.csv"}'

When the budget runs out the run parks. Answer its gate with a higher limit, and resume.
"""

import csv
from collections import Counter
from typing import Literal

from onceward import Agent, Context, Settings, step, workflow

labeller = Agent(
    "labeller",
    instructions="Say which team should handle this support ticket.",
    output=Literal["billing", "technical", "other"],
    settings=Settings(max_tokens=50),  # each request reserves its cap, so keep that small
)


@step(effect="read")
def load(path: str) -> list[dict[str, str]]:
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@step(effect="idempotent")
def save(path: str, rows: list[dict[str, str]], labels: list[str]) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*(rows[0] if rows else ()), "label"])
        writer.writeheader()
        writer.writerows({**row, "label": name} for row, name in zip(rows, labels, strict=True))


@workflow
async def label(ctx: Context, source: str, target: str, column: str = "text") -> dict[str, int]:
    async def one(text: str) -> str:
        return (await ctx.agent(labeller, text)).output

    rows = await load(source)
    labels = await ctx.map(one, [row[column] for row in rows], limit=200)
    await save(target, rows, labels)
    return Counter(labels)
