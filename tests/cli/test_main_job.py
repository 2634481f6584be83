"""Whole jobs through real processes, with requests counted at the provider."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from onceward.testing import call, prompt_of, results_of

TWENTY = '''
@tool(approval=True)
def publish(text: str) -> str:
    """Publish the summary."""
    note(f"published {text}")
    return "live"

@workflow
async def job(ctx, n: int) -> list[str]:
    async def check(i):
        review = (await ctx.agent(f"review {i}", label=f"review {i}")).output
        return (await ctx.agent(f"verify {review}", label=f"verify {i}")).output

    print("printed by the workflow")
    os.system("echo printed by its child")
    ctx.phase("check")
    checked = await ctx.map(check, range(n))
    ctx.phase("publish")
    summary = (await ctx.agent(f"summarise {len(checked)}", label="summary")).output
    await ctx.agent(f"publish {summary}", tools=[publish], label="publisher")
    return checked
'''


def echo(request):
    prompt = prompt_of(request)
    if prompt.startswith("publish") and not results_of(request):
        return call("publish", text="all")
    return f"<{prompt}>"


def test_twenty_items_are_paid_for_once_across_an_approval(shell, tmp_path):
    provider = shell.provider
    provider.reply, provider.latency = echo, (0, 0.05)
    shell.write(TWENTY)
    where = ("--store", "sqlite:///my runs.db", "--scope", "acme inc")
    parked = shell("run", "flow.py", "--args", '{"n": 20}', *where, status=3)
    assert (provider.count, shell.effects) == (42, [])

    approve = shlex.split(parked.stderr.splitlines()[-1].removeprefix("Next: onceward"))
    assert approve[0] == "approve"
    resume = shlex.split(shell(*approve).stderr.splitlines()[-1].removeprefix("Next: onceward"))
    done = shell.json(*resume)
    assert done["output"] == [f"<verify <review {i}>>" for i in range(20)]
    assert (provider.count, shell.effects) == (43, ["published all"])
    assert (done["usage"]["requests"], done["saved"]["requests"]) == (1, 42)

    elsewhere = ("--store", "sqlite:///my café/my runs.db", "--scope", "acme inc")
    again = shell.json("resume", done["id"][:8], *elsewhere, cwd=tmp_path)
    assert (again["output"], again["resumed_from"]) == (done["output"], done["id"])
    assert (provider.count, shell.effects) == (43, ["published all"])

    stranger = ("--store", "sqlite:///my runs.db", "--scope", "acme")
    assert shell.json("runs", *stranger) == []
    for command in ("show", "resume", "cancel"):
        refusal = shell.json(command, done["id"], *stranger, status=1)
        assert refusal["error"]["code"] == "run.not_found"
    listed = shell.json("runs", *where)
    assert [run["id"] for run in listed] == [again["id"], done["id"], done["resumed_from"]]
    cost = shell.json("show", done["id"], *where)["cost"]
    assert cost["by_phase"]["check"]["reused"]["requests"] == 40
    assert cost["by_agent"]["publisher"]["paid"]["requests"] == 1


@pytest.fixture
def example(shell):
    def reply(request):
        prompt, results = prompt_of(request), results_of(request)
        if prompt.startswith("Review"):
            return {"problems": results} if results else call("read_file", path=prompt[7:])
        return "filed" if results else call("open_ticket", title="Fix it")

    shell.provider.reply = reply
    shutil.copy(Path(__file__).with_name("opening_example.py"), shell.folder / "audit.py")
    (shell.folder / "src").mkdir()
    for name in "ab":
        (shell.folder / "src" / f"{name}.py").write_text(f"{name} = 1")
    return shell


def test_the_opening_example_runs_from_python(example):
    command = [sys.executable, "audit.py"]
    printed = subprocess.check_output(command, cwd=example.folder, env=example.env, text=True)
    assert printed.startswith("completed filed Usage(")
    assert (example.provider.count, example.provider.rejected) == (6, [])


def test_the_opening_example_runs_from_the_command_line_and_follows_an_edit(example):
    shell, provider = example, example.provider
    model = ("--model", "openai:gpt-5")
    del shell.env["ONCEWARD_MODEL"]
    run = shell.json("run", "audit.py", "--args", '{"folder": "src"}', *model, status=3)
    assert shell.json("approve", run["gates"][0]["id"])["decision"]["by"] == "ada"
    assert shell("resume", run["id"]).stdout == "filed\n"
    assert provider.count == 6

    shell.edit('f"Review {path}"', 'f"Review  {path}"', "audit.py")
    preview = shell("resume", run["id"], "--dry-run").stdout
    assert "src/a.py / reply: prompt changed: 'Review src/a.py' -> 'Review  src/a.py'" in preview
    shell.edit('f"Review  {path}"', 'f"Review {path}"', "audit.py")
    assert (provider.count, len(shell.json("runs"))) == (6, 2)

    (shell.folder / "src" / "b.py").write_text("b = 2")
    rechecked = shell("resume", run["id"], "--recheck", status=3).stderr
    assert "src/b.py / reply: " in rechecked and "src/a.py / reply" not in rechecked
    assert "Saved by reuse: 3 requests" in rechecked
    assert "this call: " in rechecked and "earlier call: " in rechecked
    assert provider.count == 8
    newest = shell.json("runs")[0]
    assert "b = 2" in shell("show", newest["id"], "--task", "src/b.py").stdout
    assert "Ran live, because:" in shell("show", newest["id"]).stdout
    shell("reuse", newest["gates"][0]["id"])
    assert shell.json("resume", run["id"])["status"] == "completed"
