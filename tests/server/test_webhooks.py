import asyncio
import base64
import contextlib
import json

import openai
import pytest
from fastapi import FastAPI, Request, Response

from onceward import Engine, OncewardError
from onceward.server import Webhook, webhooks, working
from tests.server import flows
from tests.support.served import eventually, listening

SECRET = "whsec_" + base64.b64encode(b"k" * 32).decode()


class Receiver:
    """Answers with `status`, and keeps what it was sent."""

    def __init__(self):
        self.status, self.got = 204, []

    async def receive(self, request: Request):
        self.got.append((dict(request.headers), await request.body()))
        return Response(status_code=self.status)

    async def has(self, count):
        async def enough():
            return len(self.got) >= count

        await eventually(enough)


@pytest.fixture
async def receiver(monkeypatch):
    monkeypatch.setattr(webhooks, "POLL_SECONDS", 0.02)
    app, receiver = FastAPI(), Receiver()
    app.post("/hook")(receiver.receive)
    async with listening(app) as url:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("ONCEWARD_WEBHOOK_URL", f"{url}/hook")
        monkeypatch.setenv("ONCEWARD_WEBHOOK_SECRET", SECRET)
        yield receiver


@contextlib.asynccontextmanager
async def replica(url):
    async with Engine(url) as engine, working(engine, worker=False):
        yield engine


async def test_replicas_announce_each_gate_and_ending_once_and_signed(store_url, receiver):
    async with Engine(store_url, scope="acme") as engine:
        runs = [await engine.run(flows.quiz()) for _ in range(5)]
        await engine.cancel(runs[0])
        for run in runs[1:]:
            await engine.answer(run.gates[0], 1)
            await engine.recover(run)
        async with working(engine, worker=False), working(engine, worker=False):
            await receiver.has(10)
            await asyncio.sleep(0.1)
    # Another implementation of the signature checks ours.
    verifier = openai.OpenAI(api_key="unused", webhook_secret=SECRET).webhooks
    for headers, body in receiver.got:
        verifier.verify_signature(body, headers)
    sent = [json.loads(body) for _, body in receiver.got]
    assert sorted((s["type"], s["scope"], s["data"]["id"]) for s in sent) == sorted(
        [("gate.opened", "acme", run.gates[0].id) for run in runs]
        + [("run.ended", "acme", run.id) for run in runs]
    )


async def test_a_refused_webhook_is_sent_again_after_a_restart(sqlite_url, receiver):
    receiver.status = 500
    async with replica(sqlite_url) as engine:
        await engine.run(flows.doubles())
        await receiver.has(1)
    receiver.status, refused = 204, len(receiver.got)
    async with replica(sqlite_url):
        await receiver.has(refused + 1)
    assert len({(headers["webhook-id"], body) for headers, body in receiver.got}) == 1


@pytest.mark.parametrize(
    ("url", "secret"),
    [("ftp://127.0.0.1/hunter2", SECRET), ("hunter2", SECRET), ("http://127.0.0.1", "hunter2")],
)
def test_a_bad_webhook_is_refused_without_being_quoted(url, secret):
    with pytest.raises(OncewardError, match=r"webhook\.invalid") as raised:
        Webhook(url, secret)
    assert "hunter2" not in str(raised.value)
