"""Against published servers, and the example that uses them."""

import os
import subprocess
import sys

from onceward import Engine
from onceward.testing import call, prompt_of, results_of
from onceward.toolsets import MCP
from tests.support.provider import Provider
from tests.support.toolsets import ROOT, calling, git, program, repository, results, running


async def test_a_commit_through_the_git_server_is_made_once(tmp_path, sqlite_url):
    repo = repository(tmp_path / "repo")
    git(repo, "config", "user.name", "Test")
    git(repo, "config", "user.email", "test@example.invalid")
    (repo / "new.txt").write_text("new")
    server = MCP([program("mcp-server-git"), "--repository", repo], approval=["git_commit"])
    model = calling(
        call("git_status", repo_path=str(repo)),
        call("git_add", repo_path=str(repo), files=["new.txt"]),
        call("git_commit", repo_path=str(repo), message="Add a file"),
    )
    async with Engine(sqlite_url, model=model) as engine:
        run = await engine.task("Commit", tools=[server])
        await engine.approve(run.gates[0])
        run = await engine.resume(run)
    assert not running(repo)
    async with Engine(sqlite_url, model=model) as engine:
        assert (await engine.resume(run)).output == "done"
        assert not running(repo)
    assert "new.txt" in results(model)[0].text
    assert git(repo, "log", "--format=%s").splitlines() == ["Add a file", "Start the notes"]


async def test_a_recheck_reads_the_filesystem_server_again_and_does_not_write(tmp_path):
    source, copy = tmp_path / "source.txt", tmp_path / "copy.txt"
    source.write_text("first")
    server = MCP([program("mcp-server-filesystem"), tmp_path])
    model = calling(
        call("write_file", path=str(copy), content="written"),
        call("read_text_file", path=str(source)),
        call("read_text_file", path=str(tmp_path / "absent.txt")),
    )
    async with Engine("memory:", model=model) as engine:
        run = await engine.task("Go", tools=[server])
        assert (copy.read_text(), results(model)[1].text) == ("written", "first")
        copy.unlink()
        source.write_text("second")
        await engine.resume(run, recheck=True)
    _, read, absent = results(model)
    assert (read.text, absent.is_error, copy.exists()) == ("second", True, False)
    assert not running(tmp_path)


def test_the_research_example_reports_from_both_servers(tmp_path):
    repo = repository(tmp_path / "repo")
    found = [os.path.dirname(program(f"mcp-server-{name}")) for name in ("git", "filesystem")]

    def reply(request):
        if request.output_schema:
            return {"questions": ["What is in the notes?", "Who began them?"]}
        if not request.tools:
            return prompt_of(request)
        if seen := results_of(request):
            return " ".join(seen)
        assert not {"write_file", "git_commit"} & {tool.name for tool in request.tools}
        if "Who" in prompt_of(request):
            return call("git_log", repo_path=str(repo))
        return call("read_text_file", path=str(repo / "notes.txt"))

    with Provider(reply) as provider:
        env = os.environ | provider.env | {"PATH": os.pathsep.join([*found, os.environ["PATH"]])}
        env.pop("ONCEWARD_STORE", None)
        command = [sys.executable, ROOT / "examples/research.py", "How did it start?", repo]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Start the notes" in done.stdout and "two" in done.stdout
    assert (provider.count, provider.rejected) == (6, [])
    assert not running(repo)
