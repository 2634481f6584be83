"""A lead agent with two named teammates, who remember their work after the command has ended.

onceward run examples/team.py --args '{"goal": "Plan a move from MySQL to PostgreSQL"}'
onceward agents
onceward send lead "Now fit it into one weekend." --wait
onceward send critic "Which risk worries you most?" --wait
"""

from onceward import Agent, Context, workflow
from onceward.toolsets import Delegation

planner = Agent("planner", instructions="Write short, concrete plans, and revise them when asked.")
critic = Agent("critic", instructions="Name the three likeliest ways in which a plan fails.")
lead = Agent(
    "lead",
    instructions=(
        "You lead two agents, named planner and critic. When you need more from one, write to it "
        "with send_message, and get its answer with read_task. End with the plan that you choose."
    ),
    # With no definitions, it can write to its teammates but cannot start new agents.
    tools=[Delegation()],
)


@workflow
async def team(ctx: Context, goal: str) -> str:
    planning = await ctx.spawn(planner, goal, name="planner")
    doubting = await ctx.spawn(critic, f"What tends to go wrong with this? {goal}", name="critic")
    plan, risks = await planning.result(), await doubting.result()
    brief = f"Goal: {goal}\n\nFirst plan:\n{plan.output}\n\nRisks:\n{risks.output}"
    leading = await ctx.spawn(lead, brief, name="lead")
    return (await leading.result()).output
