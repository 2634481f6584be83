"""The runs that a model starts and follows through tools, and the rule for which it may reach."""

from __future__ import annotations

from collections.abc import Sequence
from os.path import basename
from typing import Any

from onceward.engine import cancelling
from onceward.engine.client import Client
from onceward.engine.revisions import Revision
from onceward.engine.runtime import RUNTIME
from onceward.engine.slots import beside, slot_on
from onceward.errors import OncewardError, clamp
from onceward.execution.context import CallContext
from onceward.journal.runs import RUN, RunRow, is_id, run_of
from onceward.records import Budget, Gate, Preview
from onceward.stores.protocol import Query
from onceward.workflows.programs import Program
from onceward.workflows.scripts import Allow, Script
from onceward.workflows.scripts.allow import pick

MAX_DEPTH = 3
MAX_SEARCHED = 1000
"""How many of the scope's runs or gates a listing looks through."""


class ToolRuns:
    """What one tool call may do with runs. Each method takes and gives whole ids.

    `key` is the same on each retry of the call, so that a retry finds the run that it started.
    `budget` caps each new line. `parent` is the run of the calling agent, if there is one, and
    `payers` are the budgets that this agent draws on.
    """

    def __init__(
        self,
        client: Client,
        allow: Allow,
        budget: Budget | None,
        key: str,
        parent: RunRow | None = None,
        payers: Sequence[str] = (),
    ) -> None:
        self.client, self._launcher = client, client.launcher
        self._allow, self._budget, self._key = allow, budget, key
        self._parent, self._payers = parent, payers
        self._tags = parent.tags if parent else {}

    @classmethod
    def of_call(
        cls,
        context: CallContext,
        allow: Allow,
        budget: Budget | None,
        key: str,
        payers: Sequence[str],
    ) -> ToolRuns:
        """For a tool that an agent calls from inside a run."""
        client = Client(RUNTIME.get(), context.scope, context.run.owner)
        return cls(client, allow, budget, key, context.run, payers)

    async def start_script(self, source: str, args: dict[str, Any] | None) -> str:
        return await self._start(await self._script(source), args)

    async def start_workflow(self, name: str, args: dict[str, Any] | None) -> str:
        return await self._start(pick("workflow", name, self._allow.workflows), args)

    async def resume(self, run: str, script: str | None, args: dict[str, Any] | None) -> str:
        head, launcher = await self._head(run), self._launcher
        for earlier in await self._rows(Query(RUN, parent=head.line)):
            if earlier.resumed_by == self._key:
                return earlier.id
        fields = self._lineage(head) | {"resumed_by": self._key}
        revision = Revision(args, program=await self._program(head, script), fields=fields)
        await beside(slot_on(launcher.runtime), launcher.resume(head.line, revision))
        return await self.newest(run)

    async def preview(self, run: str, script: str | None, args: dict[str, Any] | None) -> Preview:
        head = await self._head(run)
        revision = Revision(args, program=await self._program(head, script))
        return await self._launcher.preview(head.line, revision)

    async def cancel(self, run: str) -> str:
        """Ask the line's newest run to stop, and give its id."""
        await cancelling.cancel(self._launcher, (await self._head(run)).line, self.client.owner)
        return await self.newest(run)

    async def newest(self, run: str) -> str:
        return (await self._head(run)).id

    async def awaitable_line(self, run: str) -> str | None:
        """The run's line, if its ending wakes the calling agent. Only then can that one park."""
        head = await self._head(run)
        return head.line if self._is_child(head) else None

    async def latest(self, limit: int) -> list[dict[str, Any]]:
        """The caller's runs in outline, newest first."""
        for searched in (limit, MAX_SEARCHED):
            rows = await self._rows(Query(RUN, newest_first=True, limit=searched))
            runs = list(filter(self._may_reach, rows))
            if len(runs) == limit or len(rows) < searched:
                break
        return [
            {"run": r.id, "workflow": r.workflow, "status": r.status, "resumes": r.resumed_from}
            for r in runs[:limit]
        ]

    async def gates(self, limit: int) -> list[Gate]:
        """The open gates of the caller's runs, oldest first."""
        reachable: dict[str, bool] = {}
        for searched in (limit, MAX_SEARCHED):
            gates = await self.client.gates(limit=searched)
            for line in {gate.line for gate in gates} - reachable.keys():
                head = await self._launcher.head(line)
                reachable[line] = head is not None and self._may_reach(head)
            mine = [gate for gate in gates if reachable[gate.line]]
            if len(mine) == limit or len(gates) < searched:
                break
        return mine[:limit]

    async def _rows(self, query: Query) -> list[RunRow]:
        return list(map(run_of, await self.client.store.find(self.client.scope, query)))

    async def _head(self, run: str) -> RunRow:
        """The newest run of a line. One that the caller may not reach is reported as missing."""
        launcher, id = self._launcher, run.strip().lower()
        row = await launcher.store.get(launcher.scope, RUN, id) if is_id(id) else None
        head = await launcher.head(run_of(row).line) if row else None
        if head is None or not self._may_reach(head):
            raise OncewardError(
                "run.not_found",
                f"You have no run '{clamp(run)}'. Give the whole id that you got when it started.",
            )
        return head

    def _may_reach(self, run: RunRow) -> bool:
        # Tags choose credentials, so a run that has other tags is another user's.
        if (run.owner, run.tags) != (self.client.owner, self._tags) or run.line in self._above():
            return False
        if (allowed := self._allow.workflows.get(run.workflow)) is None:
            return run.script is not None
        if self._launcher.runtime.programs.is_run_of(run, allowed):
            return True
        # After a restart, a workflow made with no key is known only to the agent that started it.
        has_key = any(x and x.key for x in (run.definition, allowed.definition))
        file = (run.definition and run.definition.file) or run.file
        return self._is_child(run) and not has_key and basename(file) == basename(allowed.file)

    def _is_child(self, run: RunRow) -> bool:
        return self._parent is not None and self._parent.line in run.wakes

    def _above(self) -> list[str]:
        """The calling agent's line, and the lines that started it."""
        return [*self._parent.ancestors, self._parent.line] if self._parent else []

    async def _script(self, source: str) -> Script:
        script = Script(source, self._allow)
        await script.check()
        return script

    async def _program(self, head: RunRow, source: str | None) -> Program[Any]:
        """A resumed script has the caller's rights, whatever it had before."""
        if head.script:
            return await self._script(head.script.source if source is None else source)
        if source is not None:
            raise OncewardError(
                "script.invalid", f"Run {head.id} is of a saved workflow, so it takes no script."
            )
        saved: Program[Any] = self._allow.workflows[head.workflow]
        return saved

    async def _start(self, program: Program[Any], args: dict[str, Any] | None) -> str:
        launcher, invocation = self._launcher, program.with_json(args or {})
        key = f"tool:{self._key}"
        run = launcher.new_run(invocation, self.client.owner, self._budget, None, key, self._tags)
        if self._parent:
            run = run.changed(model=self._parent.model, **self._lineage(run))
        # Under a worker it waits in the queue, so that it counts toward that worker's limits.
        if slot_on(launcher.runtime) and launcher.runtime.programs.find(run):
            await launcher.create(run, True, lambda: launcher.enqueue(run))
        else:
            await launcher.create(run, True, lambda: launcher.begin(run, program))
        return run.id

    def _lineage(self, run: RunRow) -> dict[str, Any]:
        """The lines that the run wakes when it ends, and the budgets that it draws on.

        A resume by another agent adds to them, and removes none.
        """
        if self._parent is None:
            return {}
        if len(self._above()) > MAX_DEPTH:
            raise OncewardError(
                "workflow.too_deep", f"Runs may start runs {MAX_DEPTH} deep. Do this work yourself."
            )
        lists = {
            "ancestors": [*run.ancestors, *self._above()],
            "wakes": [*run.wakes, self._parent.line],
            "payers": [*run.payers, *self._payers],
        }
        return {name: list(dict.fromkeys(items)) for name, items in lists.items()}
