"""The console in headless Chromium."""

import asyncio
import os
import re
import shutil

import pytest
from playwright.async_api import expect

from onceward.server import tokens
from tests.server import flows
from tests.support.served import chromium

pytestmark = pytest.mark.skipif(
    not shutil.which("chromium") and os.environ.get("CI", "").lower() != "true",
    reason="needs chromium on PATH",
)
expect.set_options(timeout=20_000)
MARKUP = "<img src=x onerror=alert(1)><b>Bo</b>"


@pytest.fixture
async def page(served):
    """A browser's page, which must raise no error and ask nothing of another host."""
    async with chromium() as browser:
        page, errors, requested = await browser.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda m: "Security" in m.text and errors.append(m.text))
        page.on("request", lambda request: requested.append(request.url))
        yield page
    assert errors == []
    assert [url for url in requested if not url.startswith(served.url) or "ow_" in url] == []


async def press(within, name):
    await within.get_by_role("button", name=name, exact=True).click()


async def test_start_watch_approve_with_edits_complete_and_resume(served, page):
    finish, complete = asyncio.Event(), served.model.complete

    async def slowly(request, on_text=None):
        while len(request.messages) > 1 and not finish.is_set():
            on_text("Still writing. ")
            await asyncio.sleep(0.05)
        return await complete(request)

    served.model.complete = slowly
    await page.goto(await tokens.create_link(served.engine, served.url))
    await press(page, "Start a run")
    assert "ow_" not in page.url and await page.evaluate("document.cookie") == ""
    await page.get_by_role("dialog").get_by_role("combobox").select_option("payout")
    await page.get_by_label("to", exact=True).fill(MARKUP)
    await press(page, "Start")

    gate, status = page.get_by_role("article"), page.locator(".title .pill")
    await expect(gate).to_contain_text(MARKUP)
    await expect(page.get_by_role("button", name="teller: live, waiting")).to_be_visible()
    await press(gate, "Edit…")
    await gate.get_by_label("cents").fill('"lots"')
    await press(gate, "Approve with edits")
    await expect(gate.get_by_role("alert")).to_contain_text("still open")
    await gate.get_by_label("cents").fill(str(2**70 + 1))
    await page.keyboard.press("Enter")

    await expect(page.get_by_role("log")).to_contain_text("Still writing. Still writing.")
    finish.set()
    await expect(status).to_have_text("completed")
    await expect(page.get_by_role("log")).to_contain_text(f"sent {2**70 + 1}")
    assert flows.PAID == [(MARKUP, 2**70 + 1)]
    assert await page.locator("main img, main b").count() == 0

    await press(page, "Resume…")
    await expect(page.locator(".plan")).to_contain_text("3 calls reused")
    await page.get_by_label("to", exact=True).fill("Cy")
    await expect(page.locator(".plan ins")).to_have_text("Cy")
    await press(page, "Resume")
    await expect(gate).to_contain_text(str(2**70 + 1))
    await expect(page.get_by_role("group", name="Line of resumes").locator("a")).to_have_count(2)
    await press(gate, "Reuse the result")
    await expect(status).to_have_text("completed")
    await expect(page.locator("section", has_text="Why calls ran again")).to_contain_text("Cy")
    assert len(flows.PAID) == 1


async def test_an_agent_is_messaged_and_stopped_by_its_owner_alone(served, page):
    await served.hire("Kit")
    colleague = await served.caller("operate", owner="grace")
    assert (await colleague.post("/agents/kit/messages", json={"text": "Hi"})).status_code == 404
    await page.goto(await tokens.create_link(served.engine, served.url))
    await page.get_by_role("link", name="Agents").click()
    await press(page, "Approve")
    await expect(page.get_by_role("log")).to_contain_text("Done: sent 900")
    await page.get_by_label("Message").fill(MARKUP)
    await page.keyboard.press("Control+Enter")
    await expect(page.get_by_role("article")).to_contain_text(MARKUP)
    await press(page, "Stop")
    await expect(page.locator(".roster")).to_contain_text("cancelled")
    assert flows.PAID == [("Bo", 900)] and len(served.model.requests[-1].messages) == 5


async def test_the_inbox_on_a_phone_by_keyboard_and_by_role(served, page):
    payout = await served.start("payout", "parked", to="Bo\u202e")
    quiz = await served.start("quiz", "parked")
    await page.set_viewport_size({"width": 375, "height": 700})

    async def sign_in(role):
        await page.get_by_label("Token").fill((await tokens.create(served.engine, role))[0])
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("article")).to_have_count(2)

    await page.goto(f"{served.url}/#/inbox")
    await sign_in("view")
    await expect(page.get_by_role("article").first).to_contain_text(r"Bo\u{202e}")
    assert await page.get_by_role("article").get_by_role("button").count() == 0
    await press(page, "Sign out")
    await sign_in("approve")
    assert await page.evaluate("document.documentElement.scrollWidth") <= 375

    await page.get_by_label("Answer").fill("21")
    await page.get_by_role("button", name="Deny…").first.press("Enter")
    await page.keyboard.type("Not owed")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("article")).to_have_count(1)
    await page.get_by_label("Answer").press("Enter")
    await expect(page.locator("main")).to_contain_text("Nothing is waiting")
    assert (await served.engine.wait(quiz["id"])).output == 42
    assert "denied by ada: Not owed" in (await served.engine.wait(payout["id"])).output

    await page.get_by_role("link", name="Runs").click()
    await expect(page.locator("tbody tr")).to_have_count(2)
    await served.start("held", "running", name="a")
    await expect(page.locator("tbody tr")).to_have_count(3)
    await press(page, "Running")
    await expect(page.locator("tbody tr")).to_have_text([re.compile("held")])
