import importlib.util
from pathlib import Path

from onceward.server import tokens
from onceward.testing import call, prompt_of, results_of
from tests.support.provider import Provider
from tests.support.served import client, listening, reaches

EXAMPLE = Path(__file__).parents[2] / "examples" / "refunds.py"


def clerk(request):
    order, results = prompt_of(request)[6:12], results_of(request)
    if not results:
        return call("look_up", order=order)
    if "Refunded" in results[0]:
        return "Your money is on its way."
    return call("refund", order=order, dollars=float(results[0].rpartition("$")[2]))


async def test_only_a_large_refund_waits_for_a_person(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Provider(clerk) as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        spec = importlib.util.spec_from_file_location("refunds", EXAMPLE)
        spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
        async with listening(example.app) as url:
            secret, _ = await tokens.create(example.engine, "approve")
            async with client(f"{url}/ops", secret) as api:

                async def complain(order, until):
                    sent = await api.post(f"{url}/complaints", json={"order": order, "text": "Bad"})
                    return await reaches(api, sent.json()["run"], until)

                await complain("A-1001", "completed")
                (gate,) = (await complain("A-1002", "parked"))["gates"]
                await api.post(f"/gates/{gate['id']}/approve", json={"arguments": {"dollars": 200}})
                await complain("A-1002", "completed")
    assert (tmp_path / "refunds.log").read_text() == "A-1001 12.0\nA-1002 200.0\n"
    assert provider.count == 6
