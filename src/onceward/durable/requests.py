"""An SDK's model request as a call, which is priced, limited and paid for as an agent's is."""

from __future__ import annotations

from typing import Any, cast

import msgspec

from onceward.agents.preambles import HIDDEN_PROMPT_BYTES
from onceward.agents.requests import ModelCall
from onceward.agents.services import SERVICES, payers
from onceward.durable.conversations import Conversation
from onceward.durable.exchange import Exchange, StoredResponse
from onceward.durable.wire import WireRequest, is_local
from onceward.execution.context import CallContext
from onceward.journal.entries import IndexedRecord, Record
from onceward.models import rates
from onceward.models.address import account_of
from onceward.models.bound import BoundModel
from onceward.models.protocol import OnText, Reply, Request, Settings

SHOWN_CHARACTERS = 20_000


class _Passage(Request, frozen=True):
    exchange: Any = None


class _SDKModel:
    """Stands for whichever client the program uses."""

    reports_limits = True

    def __init__(self, id: str, provider: str) -> None:
        self.id, self.provider = id, provider

    async def complete(self, request: Request, on_text: OnText | None = None) -> Reply:
        exchange: Exchange = cast(_Passage, request).exchange
        await rates.on_request(exchange.request.http)
        try:
            return await exchange.perform(self.id, on_text or (lambda _: None))
        finally:
            if exchange.live is not None:
                await rates.on_response(exchange.live)


def _model_of(request: WireRequest) -> BoundModel:
    services, url = SERVICES.get(), request.base_url
    catalog = services.models.catalog
    id = f"{catalog.endpoint_at(url) or request.protocol}:{request.model}"
    provider = account_of(url, request.key)
    return services.resources.get((id, provider), lambda: catalog.observe(_SDKModel(id, provider)))


class SDKCall(ModelCall):
    batch = False

    def __init__(self, exchange: Exchange, talk: Conversation | None = None) -> None:
        """A later turn of `talk` shows only what is new, such as the instructions of a handoff."""
        request, self.exchange = exchange.request, exchange
        turn, before = (talk.turns, talk.said) if talk else (0, {})
        self.said = {"instructions": request.instructions, "prompt": "".join(request.prompts[-1:])}
        new = {name: text for name, text in self.said.items() if text != before.get(name)}
        shown: dict[str, Any] = {name: x[:SHOWN_CHARACTERS] for name, x in new.items() if x}
        shown |= {"turn": turn} if turn else {"model": request.model}
        super().__init__(_model_of(request), payers(), request.spec, shown)

    async def perform(self, context: CallContext) -> Any:
        request = self.exchange.request
        hosted = tuple(tool for tool in request.tools if not is_local(tool))
        settings = Settings(max_tokens=request.cap, provider_tools=hosted)
        hidden = HIDDEN_PROMPT_BYTES if request.body.get("tools") else 0
        # A limit on tokens goes by the length of the text.
        passage = _Passage((), request.content.decode("latin-1"), (), None, settings, self.exchange)
        # Rounded up by at most a quarter, so that many requests share one price for their ceiling.
        size = len(request.content) + hidden
        unit = 1 << max(size.bit_length() - 3, 0)
        return await self.ask(context, passage, size + -size % unit)


class RecordedCall(SDKCall):
    """A request of a `@durable` function. Its record holds the response as it came."""

    is_from_elsewhere = True

    def __init__(self, exchange: Exchange, talk: Conversation) -> None:
        super().__init__(exchange, talk)
        settings = exchange.request.settings
        self.facts: dict[str, Any] = {"follows": talk.last_key, "settings": settings}
        """For its record. It `follows` the reply whose tool calls it answers."""
        self.reply = Reply(())
        self.run_created_at = float("inf")
        """When the run that paid for it was created."""

    async def perform(self, context: CallContext) -> Any:
        data = context.record.value = dict(self.facts)
        try:
            data |= await super().perform(context)
        finally:
            if self.exchange.stored:
                data["response"] = msgspec.to_builtins(self.exchange.stored)
        return data

    def outdates(self, record: IndexedRecord) -> str:
        return "it failed before" if record.error else ""

    def decode(self, record: Record) -> StoredResponse:
        self.reply = super().decode(record)
        if isinstance(record, IndexedRecord):
            self.run_created_at = record.run.created_at
        return response_in(record)

    def token(self, record: Record) -> int:
        """It reaches the workflow only through what the function returns."""
        return 0


def response_in(record: Record) -> StoredResponse:
    return msgspec.convert(record.value["response"], StoredResponse)
