"""Someone who decides gates at random, and tells the oracle what that allows."""

from onceward import OncewardError
from tests.simulation.facts import STAMP

VERDICTS = {
    "approval": ["approve"],
    "question": ["answer"],
    "in_doubt": ["approve", "answer"],
    "repeat": ["approve", "reuse"],
}


def text_of(arguments):
    return arguments.get("text") or arguments.get("prompt") or arguments.get("question", "")


class Person:
    def __init__(self, world):
        self.world, self.oracle, self.random = world, world.oracle, world.random
        self._shown = {}
        """By the id of each `repeat` gate seen: its run, and the result that it showed."""

    def look_at(self, run, current):
        """Judge the gates of a run that is at rest, and count those that proved needless."""
        for gate in run.gates:
            if gate.kind == "repeat" and gate.line == run.line:
                result = gate.earlier.result
                self.oracle.check_repeat_gate(current, text_of(gate.arguments), result)
                self._shown[gate.id] = self.oracle.version, STAMP.findall(str(result))[:1]
        for id, (version, stamps) in list(self._shown.items()):
            if version == self.oracle.version and current.received.intersection(stamps):
                del self._shown[id]
                execution = self.oracle.executions[stamps[0]]
                if not (execution.vouched or execution.kept or execution.caller.kind == "keyed"):
                    self.world.note("needless gate", f"its own call then reused {stamps[0]}")

    async def decide(self, engine, gates):
        if len(gates) > 1 and self.random.random() < 0.2:
            return await self._decide_all(engine, gates)
        for gate in gates:
            try:
                await self._decide(engine, gate)
            except OncewardError as error:
                if error.code not in ("gate.withdrawn", "gate.already_decided"):
                    raise

    async def _decide_all(self, engine, gates):
        gates = [gate for gate in gates if gate.kind != "budget"]
        verdict = self.random.choice(["approve", "approve", "reuse", "reuse", "deny"])
        self.world.note("bulk decision", f"{[text_of(g.arguments) for g in gates]}: {verdict}")
        for gate in gates:
            if verdict == "approve" and verdict in gate.verdicts:
                self._approve(gate)
            elif verdict == "reuse" and gate.kind == "repeat":
                self.oracle.keep(gate.earlier.result)
        await engine.decide_all(gates, verdict)

    async def _decide(self, engine, gate):
        oracle, text = self.oracle, text_of(gate.arguments)
        if gate.kind == "budget":
            limit = 2 * gate.arguments["limit"] + gate.arguments["needed"]
            oracle.budget = max(oracle.budget, limit)
            self.world.note("budget gate", limit)
            return await engine.answer(gate, limit)
        verdict = self.random.choice([*VERDICTS[gate.kind] * 4, "deny"])
        verdict = verdict if verdict in gate.verdicts else "deny"
        earlier = gate.earlier and text_of(gate.earlier.arguments)
        self.world.note(f"{gate.kind} gate", f"{text} ({earlier}): {verdict}")
        if verdict == "answer":
            return await engine.answer(gate, oracle.supply(gate.tool, text))
        if verdict == "approve":
            self._approve(gate)
        elif verdict == "reuse":
            oracle.reuse(earlier.split()[0], gate.earlier.result)
            # An agent that is taken over brings the effects that it made.
            for uses in self.world.plans.get(earlier, []) if gate.tool == "spawn" else ():
                for use in uses:
                    oracle.reuse(use.name, "")
        is_own = gate.tool != "spawn" and self.world.run and gate.line == self.world.run.line
        whole = bool(is_own) and gate.kind in ("approval", "repeat") and self.random.random() < 0.1
        if whole:
            self.world.note("whole tool")
            version = self.world.versions.get(gate.run_id, oracle.version)
            oracle.decide_for_tool(gate.tool, gate.kind, verdict, version)
            # The gates that are open beside it stay covered, also if the run is revised first.
            for other in self.world.run.gates if verdict == "approve" else ():
                if other.id != gate.id and (other.tool, other.kind) == (gate.tool, gate.kind):
                    self._approve(other)
        await getattr(engine, verdict)(gate, whole_tool=whole)

    def _approve(self, gate):
        text, earlier = text_of(gate.arguments), gate.earlier and text_of(gate.earlier.arguments)
        shown = earlier.split()[0] if earlier else ""
        self.oracle.approve(text.split()[0], repeat=gate.kind != "approval", shown=shown)
        if gate.tool == "spawn":
            self.oracle.approve_spawn(self.world.plans[text], self.world.plans.get(earlier, []))
