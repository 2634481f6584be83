"""One HTTP exchange between an SDK and a provider, carried out only when the run says so.

The request is sent by the SDK's own client, on the caller's loop or on a thread. The response is
read there to its end, however fast the caller takes it.
"""

from __future__ import annotations

import asyncio
import contextvars
import queue
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

from msgspec import Struct

from onceward.durable.crossing import await_on, call_on, result_of, running_loop, unwrappable
from onceward.durable.wire import ResponseReader, WireRequest
from onceward.models.failures import Refused, redact
from onceward.models.protocol import ModelError, OnText, Reply

_KEPT_HEADERS = ("content-type", "request-id", "x-request-id", "x-should-retry")
_LONGEST_RETRY_SECONDS = 60
_ABOUT_BYTES = ("content-encoding", "content-length", "transfer-encoding")


class StoredResponse(Struct, frozen=True, omit_defaults=True):
    status: int
    """It is 0 if no response came."""
    headers: dict[str, str]
    body: str
    failure: str = ""
    """If the connection failed, also after this body: the name of the HTTP client's exception."""


class Exchange:
    def __init__(self, request: WireRequest, send: Callable[[], Any], is_async: bool) -> None:
        """`send` gives a response whose body is unread."""
        self.request, self._send = request, send
        self.loop = running_loop() if is_async else None
        self._httpx = sys.modules[type(request.http).__module__.partition(".")[0]]
        self._inbox: Any = asyncio.Queue() if is_async else queue.SimpleQueue()
        """A stream's head and its early bytes, and then None."""
        self.live: Any = None
        """The provider's response, unless the request was replayed or failed to get one."""
        self._reader: ResponseReader
        self._failure: BaseException | None = None
        """What the client raised."""
        self._passed = 0
        self._is_dropped = False
        self.stored: StoredResponse | None = None
        self.is_streaming = False
        self._outcome: Future[Any]
        self._finishes = False

    async def perform(self, model: str, on_text: OnText) -> Reply:
        """Send it, from the host's loop. Raises `ModelError` unless a whole reply comes."""
        host = asyncio.get_running_loop()

        def show(text: str) -> None:
            call_on(host, on_text, text)

        begin = partial(self._begin, model, show)
        try:
            if self.loop:
                await await_on(self.loop, self._pump_async(begin))
            else:
                done, variables = Future[None](), contextvars.copy_context()
                done.set_running_or_notify_cancel()
                job = partial(variables.run, self._pump, begin, done)
                threading.Thread(target=job, name="onceward-request", daemon=True).start()
                await asyncio.wrap_future(done)
            return self._reply()
        except asyncio.CancelledError:
            self._is_dropped = True
            raise
        except Refused as refused:
            error = refused.coded(model, [self.request.key])
            error.billed = self.live.is_success
            self._store_failure(wait=refused.retry_after or 0)
            raise error from None
        except ModelError as error:
            self._failure = self._httpx.RemoteProtocolError(error.message)
            self._store_failure("RemoteProtocolError")
            raise
        except Exception as error:
            self._failure, httpx = error, self._httpx
            unsent = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
            message = f"The request to {model} failed ({type(error).__name__})."
            self._store_failure(type(error).__name__)
            billed = isinstance(error, httpx.TransportError) and not isinstance(error, unsent)
            raise ModelError("model.connection", message, billed=billed) from None

    def _begin(self, model: str, on_text: OnText, response: Any) -> None:
        is_stream = "text/event-stream" in response.headers.get("content-type", "")
        self.live, self.is_streaming = response, is_stream and response.is_success
        self._reader = ResponseReader(self.request, model, on_text, self.is_streaming)
        if self.is_streaming:
            self._put(response)

    def _feed(self, chunk: bytes) -> None:
        if early := self._reader.feed(chunk):
            self._passed += len(early)
            self._put(early)

    async def _pump_async(self, begin: Callable[[Any], None]) -> None:
        response = await self._send()
        try:
            begin(response)
            async for chunk in response.aiter_bytes():
                self._feed(chunk)
        finally:
            await response.aclose()

    def _pump(self, begin: Callable[[Any], None], done: Future[None]) -> None:
        try:
            response = self._send()
            try:
                begin(response)
                for chunk in response.iter_bytes():
                    if self._is_dropped:
                        break
                    self._feed(chunk)
            finally:
                response.close()
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    def _reply(self) -> Reply:
        response, content = self.live, self._reader.content
        text = content.decode("utf-8", "surrogateescape")
        if not response.is_success:
            raise Refused(response.status_code, text[:2000], response.headers)
        reply = self._reader.reply()
        self.stored = StoredResponse(response.status_code, self._kept_headers(), text)
        return reply

    def _kept_headers(self) -> dict[str, str]:
        headers = self.live.headers
        return {name: headers[name] for name in _KEPT_HEADERS if name in headers}

    def _store_failure(self, failure: str = "", wait: float = 0) -> None:
        """Keep what the SDK saw, so that a replay raises and retries alike, but with no pause."""
        if self.live is None:
            self.stored = StoredResponse(0, {}, "", failure)
            return
        content = self._reader.content[: self._passed if failure else None]
        body = redact(content.decode("utf-8", "surrogateescape"), [self.request.key])
        # An SDK may give up when it is asked to wait for long.
        pause = round(wait * 1000) if wait > _LONGEST_RETRY_SECONDS else 1
        headers = self._kept_headers() | {"retry-after-ms": str(pause)}
        self.stored = StoredResponse(self.live.status_code, headers, body, failure)

    def _put(self, item: Any) -> None:
        if self.loop:
            call_on(self.loop, self._inbox.put_nowait, item)
        else:
            self._inbox.put(item)

    def follow(self, outcome: Future[Any], finishes: bool) -> None:
        """`outcome` is done once the call is committed. For a replay it holds the response.

        With `finishes`, a stream that its caller closes early is still read to its end.
        """
        self._outcome, self._finishes = outcome, finishes
        outcome.add_done_callback(lambda _: self._put(None))

    def response(self) -> Any:
        return self._answer(self._inbox.get())

    async def response_async(self) -> Any:
        return self._answer(await self._next())

    async def _next(self) -> Any:
        try:
            return await self._inbox.get()
        except asyncio.CancelledError:
            self._outcome.cancel()
            raise

    def _answer(self, head: Any) -> Any:
        make = partial(self._httpx.Response, request=self.request.http)
        content = b"" if head else self._rest()
        if (live := self.live) is None:
            stored: StoredResponse = self._outcome.result()
            if not stored.status:
                raise self._stored_failure(stored)
            content = stored.body.encode("utf-8", "surrogateescape")
            status, headers = stored.status, list(stored.headers.items())
            if stored.failure:
                self._failure, head = self._stored_failure(stored), True
                self._put(content)
                self._put(None)
        else:
            status = live.status_code
            headers = [x for x in live.headers.multi_items() if x[0] not in _ABOUT_BYTES]
        if head:
            return make(status, headers=headers, stream=_stream_class(self._httpx)(self))
        return make(status, headers=headers, stream=self._httpx.ByteStream(content))

    def _stored_failure(self, stored: StoredResponse) -> BaseException:
        kind = getattr(self._httpx, stored.failure, None)
        if not (kind and issubclass(kind, self._httpx.RequestError)):
            kind = self._httpx.ConnectError
        error: BaseException = kind("The connection failed.", request=self.request.http)
        return error

    def _rest(self) -> bytes:
        """What was held back until the commit. Raises what the caller should see instead."""
        try:
            result_of(self._outcome)
        except Exception as error:
            if not (self._failure or (isinstance(error, ModelError) and self.live is not None)):
                raise unwrappable(error) from None
        if self._failure:
            raise self._failure
        return b"" if self.live is None else self._reader.content[self._passed :]

    def chunks(self) -> Iterator[bytes]:
        yield from iter(self._inbox.get, None)
        yield self._rest()

    async def chunks_async(self) -> AsyncIterator[bytes]:
        while (chunk := await self._next()) is not None:
            yield chunk
        yield self._rest()

    def close(self) -> None:
        if not self._finishes:
            self._outcome.cancel()
        while not self._outcome.done():
            self._inbox.get()

    async def close_async(self) -> None:
        if not self._finishes or isinstance(sys.exception(), asyncio.CancelledError):
            self._outcome.cancel()
        while not self._outcome.done():
            await self._next()


@cache
def _stream_class(httpx: Any) -> Any:
    class Stream(httpx.SyncByteStream, httpx.AsyncByteStream):  # type: ignore[misc]
        def __init__(self, exchange: Exchange) -> None:
            self._exchange = exchange

        def __iter__(self) -> Iterator[bytes]:
            return self._exchange.chunks()

        def __aiter__(self) -> AsyncIterator[bytes]:
            return self._exchange.chunks_async()

        def close(self) -> None:
            self._exchange.close()

        async def aclose(self) -> None:
            await self._exchange.close_async()

    return Stream
