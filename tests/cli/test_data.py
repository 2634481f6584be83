"""Moving and deleting runs, and the options of `run` and `resume` that the main job leaves out."""

import json

import pytest

ASK = """
@workflow
async def job(ctx, word: str = "one") -> str:
    return (await ctx.agent(word, label="writer")).output + await ctx.ask("More?", answer=str)
"""


def test_a_parked_run_moves_to_another_store_and_finishes_there(shell):
    shell.write(ASK)
    shell.provider.reply = lambda request: "é\u2028"
    run = shell.json("run", "flow.py", status=3)
    shell("export", run["id"], "--output", "my runs.jsonl")
    assert "exists" in shell("export", "--output", "my runs.jsonl", status=1).stderr
    other = ("--store", (shell.folder / "other").as_uri())
    assert shell.json("import", "my runs.jsonl", *other)["runs"] == 1
    as_list = shell("export", "--json").stdout
    assert isinstance(json.loads(as_list), list)
    assert shell.json("import", "-", "--skip-existing", *other, input=as_list)["skipped"] == 1

    gate = run["gates"][0]["id"]
    assert shell.json("answer", gate, "3", *other, status=1)["error"]["code"].startswith("gate.")
    assert shell.json("answer", gate, '"!"', "--by", "bo", *other)["decision"]["by"] == "bo"
    done = shell.json("resume", run["id"], *other)
    assert (done["output"], shell.provider.count) == ("é\u2028!", 1)

    assert shell.json("gc", *other)["runs"] == 0
    assert shell.json("gc", "--older-than", "0", "--dry-run", *other)["runs"] == 2
    shell("delete", run["id"], *other)
    assert shell.json("gc", "--older-than", "0s", *other)["runs"] == 1
    assert shell.json("runs", *other) == []


def test_a_resume_takes_new_arguments_a_redo_and_a_moved_file(shell):
    shell.write(ASK)
    run = shell.json("run", "flow.py", "--idempotency-key", "k", status=3)
    assert shell.json("run", "flow.py", "--idempotency-key", "k", status=3)["id"] == run["id"]
    (shell.folder / "flow.py").rename(shell.folder / "moved.py")
    assert "--file" in shell("resume", run["id"], status=1).stderr
    shell("resume", run["id"], "--file", "moved.py", "--args", '{"word": "two"}', status=3)
    [reason] = shell.json("resume", run["id"], "--redo", "writer", status=3)["reasons"]
    assert reason["call"] == "writer / reply"
    assert shell.provider.prompts == ["one", "two", "two"]


def test_a_sandboxed_script_is_read_again_by_a_resume(shell):
    pytest.importorskip("pydantic_monty")
    (shell.folder / "script.py").write_text('await ctx.agent("one")\nawait ctx.agent("two")')
    run = shell.json("run", "script.py", "--sandbox")
    shell.edit("two", "three", "script.py")
    shell("resume", run["id"])
    assert shell.provider.prompts == ["one", "two", "three"]
