"""Budgets: every request reserves the most that it can cost, and settles what it did cost.

An account is the budget of a run or of one task. Its spend comes from the line's journal. Once
another line draws on it, each line keeps its own share of it in the store (budget_rows.py).
"""

from __future__ import annotations

import asyncio
import math
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onceward.agents import budget_rows
from onceward.agents.budget_rows import BudgetRow, Share, ShareRow, less
from onceward.errors import Denied, OncewardError
from onceward.execution.context import Call, CallContext
from onceward.journal.entries import Record
from onceward.journal.runs import RunRow
from onceward.journal.writer import unless_conflict
from onceward.models.catalog import BoundModel
from onceward.records import Budget, Usage
from onceward.replay.index import ReplayIndex
from onceward.stores.protocol import Wake
from onceward.values.keys import identifier

POLL_SECONDS = 0.05
ROUNDING = 1e-9
Verdict = Literal["taken", "here", "elsewhere", "short"]

_LOCKS: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()


class Balance(Struct, frozen=True):
    usd: float | None
    """What is left, or `None` with no cap."""
    tokens: int | None
    limit: Budget
    spent: Usage
    """By the whole line and its background agents, with the most that lost requests can cost."""


def check_budget(budget: Any) -> Budget | None:
    if budget is None:
        return None
    if not isinstance(budget, Budget):
        raise OncewardError(
            "budget.invalid", f"Give a budget as Budget(usd=..., tokens=...), not {budget!r:.80}."
        )
    for name, kinds in (("usd", (int, float)), ("tokens", (int,))):
        cap = getattr(budget, name)
        if cap is not None and (type(cap) not in kinds or not 0 <= cap < math.inf):
            raise OncewardError(
                "budget.invalid", f"A budget's {name} must be a number from 0 up, not {cap!r:.80}."
            )
    return budget


def check_priced(budget: Budget, model: BoundModel) -> None:
    if budget.usd is not None and model.ceiling(0, 0) is None:
        raise OncewardError(
            "budget.unpriced",
            f"A dollar budget cannot hold, because {model.id} (or a fallback of it) has no known "
            f'price. Add [prices."{model.id}"] to onceward.toml, or set the budget in tokens.',
        )


class Account:
    """`base` is the budget as it was set, or `None` for an account that another line owns.

    The limit of such an account comes from its row. If the row is gone, nothing may be spent.
    """

    def __init__(self, id: str, name: str, base: Budget | None, spent: Usage) -> None:
        self.id, self.name, self.spent = id, name, spent
        self._owned = base is not None
        self._base = self.limit = base or Budget(tokens=0)
        self._shared: bool | None = None
        self._held = Usage()
        self._others = Share()
        self._stored: ShareRow | None = None
        """This line's share as the store has it, if that is known. No other line writes it."""
        self._freed: asyncio.Future[None] | None = None
        self._signal: asyncio.Future[None] | None = None

    @property
    def is_shared(self) -> bool:
        return bool(self._shared)

    async def reserve(self, context: CallContext, need: Usage, model: BoundModel) -> None:
        """Requests take turns, so only the first in the queue can be waiting at a gate."""
        async with context.turn_at(self.id, long=False):
            while True:
                if (verdict := await self._attempt(context, need, model)) == "elsewhere":
                    verdict = await self._poll(context, need, model)
                if verdict == "taken":
                    return
                if verdict == "here":
                    self._freed = asyncio.Future()
                    await context.rest(self._freed)
                else:
                    await self._ask(context, need)

    async def _poll(self, context: CallContext, need: Usage, model: BoundModel) -> Verdict:
        """Wait for other lines to settle. Of this process's lines that wait, only one polls."""
        async with self._lock(context, "polling"):
            while (verdict := await self._attempt(context, need, model)) == "elsewhere":
                await asyncio.sleep(POLL_SECONDS)
        return verdict

    async def hold(self, context: CallContext, need: Usage) -> None:
        """Reserve whatever the limit, for a request that an earlier execution has sent."""
        self._held += need
        async with self._lock(context):
            if self._shared is None:
                await self._fetch(context)

    def settle(self, need: Usage, cost: Usage) -> None:
        self.spent += cost
        self._held = less(self._held, need)
        if self._freed and not self._freed.done():
            self._freed.set_result(None)

    async def share(self, context: CallContext) -> str:
        """Let other lines draw on it. Returns the id for their runs' `payers`."""
        if not self._shared:
            self._shared = True
            await self.publish(context)
        return self.id

    async def publish(self, context: CallContext) -> None:
        if self._shared:
            async with self._lock(context):
                while not await self._store(context, await self._fetch(context)):
                    pass

    async def balance(self, context: CallContext) -> Balance:
        async with self._lock(context):
            await self._fetch(context)
        spent = self._others.spent + self.spent
        usd, tokens = self.limit.usd, self.limit.tokens
        return Balance(
            None if usd is None else max(usd - spent.usd, 0.0),
            None if tokens is None else max(tokens - spent.tokens, 0),
            self.limit,
            spent,
        )

    async def _attempt(self, context: CallContext, need: Usage, model: BoundModel) -> Verdict:
        """Take `need`, or say where a request in flight may yet free enough."""
        async with self._lock(context):
            while True:
                if self._shared is not False and (not self._signal or self._signal.done()):
                    self._signal = context.next_signal()
                shared = await self._fetch(context)
                check_priced(self.limit, model)
                if self._exceeded(need):
                    # The row must show this line's share as it is now. Others wait for what it
                    # holds, which may date from before a crash, and wake it if the limit rises.
                    current = self._stored == self._share(context) and self._stored.rev
                    known = shared and shared.limit == self.limit and current
                    if known or not self._shared or await self._store(context, shared):
                        break
                    continue
                self._held += need
                taken = False
                try:
                    taken = not self._shared or await self._store(context, shared)
                finally:
                    if not taken:
                        self._held = less(self._held, need)
                if taken:
                    return "taken"
        if self._held.requests:
            return "here"
        if not self._others.held.requests:
            return "short"
        if await context.read(budget_rows.is_held_elsewhere, self.id, context.run.line):
            return "elsewhere"
        # A line that has just settled and ended looks like one that died holding its share.
        latest = await context.read(budget_rows.budget_of, self.id)
        return "short" if latest == shared else "elsewhere"

    def _share(self, context: CallContext) -> ShareRow:
        return ShareRow(Share(self.spent, self._held), context.epoch if self._held.requests else 0)

    def _committed(self) -> Usage:
        return self._others.spent + self._others.held + self.spent + self._held

    def _exceeded(self, need: Usage) -> str:
        total, limit = self._committed() + need, self.limit
        if limit.usd is not None and total.usd > limit.usd + ROUNDING:
            return "usd"
        return "tokens" if limit.tokens is not None and total.tokens > limit.tokens else ""

    def _lock(self, context: CallContext, purpose: str = "writing") -> asyncio.Lock:
        """Lines in one process take turns at the row, where they would otherwise conflict."""
        key = asyncio.get_running_loop(), context.scope, self.id, purpose
        return _LOCKS.setdefault(key, asyncio.Lock())

    async def _fetch(self, context: CallContext) -> BudgetRow | None:
        """Bring the limit and the other lines' shares up to date."""
        shared = None
        if self._shared is not False:
            while (shared := await context.read(budget_rows.budget_of, self.id)) and shared.shares:
                await unless_conflict(context.commit(*shared.move_shares_out(self.id)))
            self._shared = bool(self._shared or shared)
        own = await self._stored_share(context) if shared else None
        self.limit = self._base
        if shared and own:
            self._others = shared.total - own.share
            if not self._owned:
                self._base, self.name = shared.base, shared.name
            if shared.base == self._base:
                self.limit = shared.limit
        self._next_gate(context)
        return shared

    async def _stored_share(self, context: CallContext) -> ShareRow:
        if self._stored is None:
            self._stored = await context.read(budget_rows.share_of, self.id, context.run.line)
        return self._stored

    async def _store(self, context: CallContext, old: BudgetRow | None) -> bool:
        line, raised = context.run.line, set[str]()
        if old and old.limit != self.limit:
            raised = {*await context.read(budget_rows.lines_drawing_on, self.id, old)} - {line}
        before, own = await self._stored_share(context), self._share(context)
        own.rev = before.rev
        total = self._others + own.share
        shared = BudgetRow(old.line if old else line, self.name, self._base, self.limit, total)
        shared.rev, self._stored = old.rev if old else 0, None
        rows = shared.put(self.id), own.put(self.id, line)
        if stored := await unless_conflict(context.commit(*rows, *map(Wake, raised))):
            own.rev, self._stored = own.rev + 1, own
        return stored

    def _next_gate(self, context: CallContext) -> str:
        """Apply the line's answers to the limit, and give the id of the gate that comes next."""
        count, run = 0, context.run
        while True:
            id = identifier(run.line, "budget", self.id, self._base, count)
            gate = context.gates.get(id)
            if not gate or not gate.decision:
                return id
            if gate.decision.verdict == "answer":
                value = gate.decision.value
                caps = value if isinstance(value, dict) else {gate.arguments["unit"]: value}
                higher = {k: max(v, getattr(self.limit, k) or 0) for k, v in caps.items()}
                self.limit = replace(self.limit, **higher)
            elif gate.stamp == repr(run.retry_from):  # a denial holds until the run is retried
                return id
            count += 1

    async def _ask(self, context: CallContext, need: Usage) -> None:
        id = self._next_gate(context)
        if not (unit := self._exceeded(need)):
            return
        limit, spent, needed = (getattr(x, unit) for x in (self.limit, self._committed(), need))
        show = "${:.4g}".format if unit == "usd" else "{:,} tokens".format
        state = (
            f"The budget of {self.name} is {show(limit)}: {show(spent)} spent, "
            f"and the next request may take {show(needed)}."
        )
        gate = context.call.new_gate(
            "budget",
            f"{state} Answer with a higher limit, or lower max_tokens.",
            id=id,
            arguments={"unit": unit, "limit": limit, "spent": spent, "needed": needed},
            answer_schema=_answers(self.limit, unit),
            stamp=repr(context.run.retry_from),
        )
        # A wake-up ends the wait too, since another line's gate may have raised a shared limit.
        decision = await context.ask_until(gate, self._signal if self._shared else None)
        context.record.gate = ""
        if decision and decision.verdict == "deny":
            raise Denied(f"{state} {decision.by} declined to raise it.", decision.reason)


def _answers(limit: Budget, unit: str) -> dict[str, Any]:
    caps: dict[str, dict[str, Any]] = {
        "usd": {"type": "number", "minimum": limit.usd or 0},
        "tokens": {"type": "integer", "minimum": limit.tokens or 0},
    }
    return {
        "type": [caps[unit]["type"], "object"],
        "exclusiveMinimum": getattr(limit, unit),
        "properties": caps,
        "additionalProperties": False,
        "minProperties": 1,
    }


class Meter:
    """What a line had spent when this execution began, and the accounts of its run."""

    def __init__(self, run: RunRow, index: ReplayIndex) -> None:
        self._index = index
        self._since = run.budget_from
        own = [self._account(run.line, "the run", run.budget, self.spent)] if run.budget else []
        inherited = [Account(id, "a run that was deleted", None, self.spent) for id in run.payers]
        self.accounts = (*own, *inherited)

    @cached_property
    def spent(self) -> Usage:
        return sum(self._by_task.values(), self._index.carried)

    def _account(self, id: str, name: str, budget: Budget, spent: Usage) -> Account:
        """Each tick has accounts of its own, so a limit that was raised for one does not last."""
        return Account(identifier(id, self._since) if self._since else id, name, budget, spent)

    @cached_property
    def _by_task(self) -> dict[str, Usage]:
        spent: dict[str, Usage] = {}
        index = self._index
        items: list[Any] = [x for x in index.records.values() if x.run.created_at >= self._since]
        items += [x for x in (*index.lost, *index.failed_attempts) if x.at >= self._since]
        for item in items:
            if item.usage:
                spent[item.task] = spent.get(item.task, Usage()) + item.usage
        return spent

    def open(
        self, task: str, name: str, budget: Budget | None, accounts: Sequence[Account]
    ) -> Sequence[Account]:
        """The accounts that a task is charged to, innermost first, given those around it."""
        if budget:
            accounts = (self._account(task, name, budget, Usage()), *accounts)
        for account in accounts[: len(accounts) - len(self.accounts)]:
            account.spent += self._by_task.get(task, Usage())
        return accounts


class ReadBalance(Call):
    name = spec = "budget"

    def __init__(self, meter: Meter) -> None:
        self._accounts = meter.accounts

    async def perform(self, context: CallContext) -> Any:
        accounts, index = self._accounts, context.index
        if accounts:
            return msgspec.to_builtins(await accounts[0].balance(context))
        paid = {**index.paid, context.run.id: context.paid}.values()
        spent = sum([*paid, *(sent.usage for sent in index.lost)], Usage())
        return msgspec.to_builtins(Balance(None, None, Budget(), spent))

    def decode(self, record: Record) -> Balance:
        return msgspec.convert(record.value, Balance)
