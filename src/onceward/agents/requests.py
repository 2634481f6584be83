"""One request to a model, as a journaled call that is paid for out of its task's budgets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from onceward.agents.budget import Account
from onceward.agents.messages import BYTES_PER_TOKEN, text_bytes
from onceward.agents.services import SERVICES
from onceward.execution.context import Call, CallContext
from onceward.journal.entries import Record, Sent
from onceward.journal.writer import Item
from onceward.models.bound import BoundModel
from onceward.models.protocol import DEFAULT_MAX_TOKENS, Reply, Request, Text
from onceward.records import Usage
from onceward.values.keys import token

# Nothing bounds what a provider's own tools read, so a request with them reserves an allowance.
PROVIDER_TOOL_TOKENS = 50_000
PROVIDER_TOOL_SEARCHES = 10


class ModelCall(Call):
    kind = "model"
    effect = "pure"
    batch: bool | None = None
    """Whether it goes through the provider's batch API. By default the run says."""
    likely_input = 0
    """About how many tokens the request holds, where that is known better than its bound."""

    def __init__(self, model: BoundModel, accounts: Sequence[Account], spec: str, arguments: Any):
        self.model, self.accounts = model, accounts
        self.name, self.spec, self.arguments = model.id, spec, arguments

    async def ask(self, context: CallContext, request: Request, most_input: int) -> dict[str, Any]:
        """The reply as JSON data. `most_input` is the most tokens that `request` can hold."""
        bill = _Bill(self, context, _need(self.model, request, most_input))
        send, reply = context.run.batch if self.batch is None else self.batch, None
        try:
            if send or context.index.has_batches:
                reply = await self._from_batch(context, request, most_input, bill, send)
            reply = reply or await self.model.complete(request, context.text, bill)
            context.record.usage = reply.usage
        finally:
            if self.accounts:
                await bill.close()
        data: dict[str, Any] = msgspec.to_builtins(Reply(reply.parts, reply.stop))
        return data

    async def _from_batch(
        self, context: CallContext, request: Request, most_input: int, bill: _Bill, send: bool
    ) -> Reply | None:
        """A call that wants no batch still takes the reply that an earlier batch has for it."""
        from onceward.agents.batches.asking import BatchedCall

        services = SERVICES.get()
        await services.batches.load(context)
        if not send and not services.batches.attempts(self.key):
            return None
        model = self.model.for_batches
        call = BatchedCall(context, services.batches, model, request, self.accounts, bill.failed)
        need = _need(model, request, most_input)
        return await call.reply(need, services.meter.accounts, send=send)

    def decode(self, record: Record) -> Any:
        return self.reply_in(record)

    @staticmethod
    def reply_in(record: Record) -> Reply:
        reply = msgspec.convert(record.value, Reply)
        return Reply(reply.parts, reply.stop, record.usage or Usage())

    def token(self, record: Record) -> int:
        """Only what the reply says counts, so an edit that changes no reply changes no history."""
        if record.kind != self.kind:
            return 0
        reply = self.reply_in(record)
        texts = [part.text for part in reply.parts if isinstance(part, Text)]
        return token(texts, [(call.name, call.arguments) for call in reply.calls], reply.stop)


def _need(model: BoundModel, request: Request, most_input: int) -> Usage:
    """The most that one attempt can cost."""
    cap, searches = request.settings.max_tokens or DEFAULT_MAX_TOKENS, 0
    if request.settings.provider_tools:
        most_input, searches = most_input + PROVIDER_TOOL_TOKENS, PROVIDER_TOOL_SEARCHES
    usd = model.ceiling(most_input, cap, searches)
    return Usage(1, most_input, cap, usd=usd or 0.0, unpriced=int(usd is None))


class _Bill:
    """Reserves each attempt against the budgets, and journals those that give no reply."""

    def __init__(self, call: ModelCall, context: CallContext, need: Usage) -> None:
        self._call, self._context, self._need = call, context, need
        self._holding: list[Account] = []
        self._entry: Item | None = None
        self._sent_at = context.clock.now()

    async def reserve(self) -> None:
        self._context.take_back_text()
        for account in self._call.accounts:
            await account.reserve(self._context, self._need, self._call.model)
            self._holding.append(account)
        self._sent_at = self._context.clock.now()
        self._entry = self._write(self._sent(self._need))
        if self._holding:
            # Durable first, so that a crash cannot hide a request from the budget.
            await self._context.commit()

    def settle(self, cost: Usage | None, *, replied: bool) -> None:
        if cost is None and self._context.interrupted:
            cost = self._context.record.usage = self._estimate()
            replied = True
        while self._holding:
            self._holding.pop().settle(self._need, cost or self._need)
        stored = self._entry and not self._entry.withdraw()
        self._entry = None
        if replied:
            return  # The call's record holds the cost.
        sent = self._sent(cost or self._need)
        if cost is None:
            sent.ended = "lost"
            self._context.index.lost.append(sent)
        elif cost.requests:
            sent.ended = "paid"
            self._context.pay(cost)
        if stored or sent.ended:
            self._write(sent)

    def _estimate(self) -> Usage:
        """A provider reports no usage for a reply that is cut off, so it is judged by its text."""
        read = self._call.likely_input or self._need.input_tokens
        written = text_bytes("".join(self._context.written)) // BYTES_PER_TOKEN + 1
        usd = self._call.model.ceiling(read, written)
        return Usage(1, read, written, usd=usd or 0.0, unpriced=int(usd is None))

    def failed(self, cost: Usage) -> None:
        """Journal an attempt in a batch that was billed and gave no reply."""
        self.settle(cost, replied=False)

    async def wait(self, seconds: float) -> None:
        await self.publish()
        await self._context.sleep(seconds)

    async def publish(self) -> None:
        for account in self._call.accounts:
            await account.publish(self._context)

    async def close(self) -> None:
        """Other lines wait for what it held, so they are told even if the call is abandoned."""
        context, told = self._context, False
        try:
            if context.interrupted or not context.abandoned:
                await self.publish()
                told = True
        finally:
            if not told and any(account.is_shared for account in self._call.accounts):
                context.while_executing(self.publish)

    def _sent(self, usage: Usage) -> Sent:
        call, site = self._call, self._call.site
        return Sent(call.key, call.name, self._sent_at, usage, site.task, site.label, site.phase)

    def _write(self, sent: Sent) -> Item:
        return self._context.append_later("sent", sent)
