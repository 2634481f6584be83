"""Well-behaved tenants beside every fault at once, on four hosts that get cut off from PostgreSQL.

Every length of time is a multiple of the lease, so a short lease gives a quick trial of the same
shape. `trial` runs one in a new network namespace; `python -m benchmarks.fleet neighbours` compares
a quiet one with one that has the faults.
"""

import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from onceward import OncewardError
from onceward.stores.sql.remote import ANSWER_SECONDS
from tests.proofs import tenants, waits
from tests.proofs.network import ISOLATED, Network
from tests.proofs.stage import PATIENCE, Actor, preload, staged
from tests.support.databases import Postgres

HOSTS, TENANTS, ROGUE = 4, 5, "rogue"
LOAD = {
    "floods": "completed",
    "hangs": "failed workflow.raised",
    "is_throttled": "parked waiting for a timer",
    "forks": "completed",
    "spawns": "completed",
    "is_local": "queued a worker could not take it",
}
"""The rogue tenant's runs that stop no worker, and what must become of each."""
STOPS = {
    "loops": "failed workflow.never_yields",
    "loops_and_swallows": "failed workflow.never_yields",
    "blocks": "completed",
    "kills": "failed workflow.too_many_attempts",
}
OUTAGES = ("brief_partition", "long_partition", "silent_connection", "full_disk")
FAULTS = (*LOAD, *STOPS, *OUTAGES)


def trial(size, lease, faults=FAULTS, over=None, burst=False):
    """`size` well-behaved runs arrive, and `faults` begin, evenly `over` seconds. Gives figures.

    By default that is four leases. With `burst` the runs all arrive at once.
    """
    options = json.dumps([size, lease, faults, over or 4 * lease, burst])
    command = [*ISOLATED, sys.executable, "-m", "tests.proofs.neighbours", options]
    root = Path(__file__).parents[2]
    return json.loads(subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout)


class Fleet:
    def __init__(self, stage, hosts, lease):
        self.stage, self.hosts, self.lease, self.log = stage, hosts, lease, stage.log
        self.scopes = [stage.engine.scoped(f"tenant{number}") for number in range(TENANTS)]
        self.rogue = stage.engine.scoped(ROGUE)
        self.workers, self.started, self.seen = {}, {}, Counter()
        self.outages = []

    def hire(self, host):
        url = self.stage.url.replace("127.0.0.1", host.gateway)
        self.workers[host] = Actor(host, url, self.lease, target=tenants.work)

    async def keep_staffed(self):
        """Be the process manager."""
        while True:
            for host, worker in self.workers.items():
                if not worker.process.is_alive():
                    self.hire(host)
            await asyncio.sleep(self.lease / 30)

    async def arrive(self, size, over):
        async def start(number):
            await asyncio.sleep(over * number / size)
            self.started[name := str(number)] = time.time()
            await self.scopes[number % TENANTS].start(tenants.order(self.log, name))

        await asyncio.gather(*map(start, range(size)))

    async def misbehave(self, size, over, chosen):
        lease, hosts = self.lease, self.hosts

        def run(invocation):
            return invocation.program.name, partial(self.rogue.start, invocation)

        def cut(name, host, seconds):
            return name, partial(self.partition, name, host, seconds)

        faults = [
            run(tenants.is_throttled()),
            run(tenants.local_workflow()()),
            run(tenants.floods(size // 2, lease / 30)),
            run(tenants.loops()),
            cut("brief_partition", hosts[0], lease / 3),
            run(tenants.blocks(self.log, lease * 7 / 6)),
            run(tenants.hangs()),
            ("silent_connection", partial(self.silence, hosts[1])),
            run(tenants.forks()),
            cut("long_partition", hosts[2], lease * 1.5),
            run(tenants.spawns()),
            ("full_disk", partial(self.fill_disk, lease / 15)),
            run(tenants.loops_and_swallows()),
            run(tenants.kills(self.log)),
            cut("long_partition", hosts[3], lease * 1.5),
        ]
        faults = [fault for name, fault in faults if name in chosen]
        # A few faults by themselves must still meet workers that are busy.
        first = 0 if len(chosen) == len(FAULTS) else over / 4
        await asyncio.sleep(first)
        async with asyncio.TaskGroup() as group:
            for fault in faults:
                group.create_task(fault())
                await asyncio.sleep((over - first) / len(faults))

    def note_outage(self, name, seconds, *hosts):
        now = time.time()
        self.outages += [(name, waits.Stay(host.address, now, now + seconds)) for host in hosts]
        self.seen[name] += 1

    async def partition(self, name, host, seconds):
        host.cut()
        self.note_outage(name, seconds, host)
        await asyncio.sleep(seconds)
        host.heal()

    async def silence(self, host):
        """One of the host's connections never answers again."""
        while not (
            port := await self.sql(
                f"SELECT client_port FROM pg_stat_activity WHERE client_addr = '{host.address}' "
                "ORDER BY query NOT ILIKE '%INSERT%', query_start DESC LIMIT 1"
            )
        ):
            await asyncio.sleep(0.1)
        host.cut(port)
        self.note_outage("silent_connection", ANSWER_SECONDS[0], host)

    async def fill_disk(self, seconds):
        """The server answers each append as it does when its disk is full."""
        await self.sql("INSERT INTO no_room VALUES (true)")
        self.note_outage("full_disk", seconds, *self.hosts)
        await asyncio.sleep(seconds)
        await self.sql("DELETE FROM no_room")

    async def sql(self, statement):
        return await asyncio.to_thread(self.stage.server.sql, statement)

    async def settle(self):
        async def is_busy(engine):
            if await engine.runs(status="running", limit=1):
                return True
            queued = await engine.runs(status="queued", limit=2)
            return any(not run.waiting.startswith("a worker could not take") for run in queued)

        async with asyncio.timeout(PATIENCE + 20 * self.lease):
            calm = 0
            while calm < 3:  # A run may change its status between two queries.
                with suppress(OncewardError):
                    busy = [await is_busy(engine) for engine in (*self.scopes, self.rogue)]
                    calm = 0 if any(busy) else calm + 1
                await asyncio.sleep(self.lease / 30)

    async def audit(self, size, faults):
        """Check what became of every run against the logs outside the store."""
        stage, seen, first_step, began, ended = self.stage, self.seen, {}, {}, {}
        runs = [run for engine in self.scopes for run in await engine.runs(limit=None)]
        effects = stage.effects()
        assert len(runs) == size and max(effects.values()) == 1
        for name, at in (line.split("@") for line in stage.effects(".began")):
            first_step.setdefault(name, float(at))
        for run in runs:
            name = run.arguments["name"]
            began[run.line] = self.started[name], first_step[name]
            if run.status == "completed":
                assert run.output == name and name in effects
                ended[run.line] = self.started[name], run.ended_at
            else:
                assert set(faults) - set(LOAD), run
                assert [gate.kind for gate in run.gates] == ["in_doubt"], run
            seen["completed" if run.status == "completed" else "in doubt"] += 1
        rogues = await self.rogue.runs(limit=None)
        outcomes = {
            run.workflow: f"{run.status} {run.error.code if run.error else run.waiting}"
            for run in rogues
        }
        outcomes = {name: text.partition(":")[0].strip() for name, text in outcomes.items()}
        expected = {name: outcome for name, outcome in (LOAD | STOPS).items() if name in faults}
        expected |= {"agent:helper": "completed"} if "spawns" in faults else {}
        assert outcomes == expected, outcomes
        seen["workers killed"] = stage.effects(".killed").total()
        seen["calls of the blocking step"] = stage.effects(".blocked").total()
        stays = waits.stays_by_line(stage.server)
        met = [(x.workflow, stay) for x in rogues if x.workflow in STOPS for stay in stays[x.line]]
        return {
            **seen,
            "to begin": waits.summary(began, stays, met + self.outages),
            "to end": waits.summary(ended, stays, met + self.outages),
        }


_NO_ROOM = """CREATE TABLE no_room (is_full boolean);
CREATE FUNCTION check_room() RETURNS trigger LANGUAGE plpgsql AS
'BEGIN IF EXISTS (SELECT FROM no_room) THEN RAISE disk_full; END IF; RETURN NULL; END';
CREATE TRIGGER check_room BEFORE INSERT ON onceward_entries EXECUTE FUNCTION check_room()"""


async def _trial(size, lease, faults, over, burst):
    with ExitStack() as cleanup:
        network = Network(cleanup)
        hosts = [network.host() for _ in range(HOSTS)]
        server = cleanup.enter_context(Postgres(listen_addresses="*", max_connections=200))
        with open(server.folder / "data/pg_hba.conf", "a") as rules:
            rules.write("host all all samenet password\n")
        server.sql("SELECT pg_reload_conf()")
        async with staged(server.url(), server) as stage:
            server.sql(_NO_ROOM)
            server.sql(waits.LOG_GRANTS)
            fleet = Fleet(stage, hosts, lease)
            cleanup.callback(lambda: [worker.kill() for worker in fleet.workers.values()])
            for host in hosts:
                fleet.hire(host)
            for worker in fleet.workers.values():
                await worker.hear()
            manager = asyncio.create_task(fleet.keep_staffed())
            await asyncio.gather(
                fleet.arrive(size, 0 if burst else over),
                fleet.misbehave(size, lease if burst else over, faults),
            )
            await fleet.settle()
            manager.cancel()
            return await fleet.audit(size, faults)


if __name__ == "__main__":
    preload(tenants.__name__, "openai.resources.chat")
    print(json.dumps(asyncio.run(_trial(*json.loads(sys.argv[1])))))
