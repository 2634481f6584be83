"""What really happened, and what that forbids. It imports nothing from the engine.

Every execution has a unique stamp, which is its result. So whenever a workflow receives a result,
the oracle knows which execution made it, when, for whom and after which effects.
"""

import itertools
import math
from collections import Counter, defaultdict

from tests.simulation.facts import EFFECTS, ONCE, REPLY_TOKENS, STAMP, Caller, Execution, Violation


class Oracle:
    def __init__(self):
        self.violations = []
        self.executions = {}
        self.recorded = set()
        """The stamps that the store's journal holds."""
        self.decided = set()
        """The stamps that the store's gates hold."""
        self.run = 0
        self.rechecked = self.retried = 0
        """The latest runs that had to read again, and to retry failures."""
        self._may_have_retried = 0
        """An edit that avoids a failure which was cleaned up after is a retry too."""
        self.redone = Counter()
        """By name or label, the latest run that had to do it again."""
        self.version = (0, 0)
        """The edition, and the latest run that retried, rechecked or redid anything."""
        self.revised = self.cancelled = False
        self.troubled = False
        """Whether anything has failed, so that resuming an ended run has something to retry."""
        self.budget, self._spent = math.inf, 0
        self._ticks = itertools.count()
        self._settled = []
        """What the next pass must receive first, in this order."""
        self._by_name = defaultdict(list)
        self._first_asked = {}
        self._most_asked, self._repeats, self._approvals = Counter(), Counter(), Counter()
        self._replaced = Counter()
        """By name, how often a person saw its execution and let another call take its place."""
        self._standing = set()
        self._homes = {}
        self._live_effects = {}
        """By run and identity, the effects that were called and got no earlier run's result."""
        self._spared_by_handlers = set()
        self._first_handling = math.inf
        """The first run that called an effect while an exception was under way."""

    def fail(self, kind, detail):
        self.violations.append(Violation(kind, detail))

    def resume(self, *, edition, recheck, redo, ended):
        self.run += 1
        self.rechecked = self.run if recheck else self.rechecked
        self.retried = self.run if ended else self.retried
        self.redone |= Counter(dict.fromkeys(redo, self.run))
        if edition != self.version[0] or recheck or redo or (ended and self.troubled):
            self.revised, self._settled, self._may_have_retried = True, [], self.run
        self.version = edition, self.run if recheck or redo or ended else self.version[1]
        self.cancelled = False

    def approve(self, name, *, repeat, shown=""):
        """`shown` names the execution that its gate was about."""
        self._approvals[name] += 1
        self._repeats[name] += repeat
        self._replaced[shown] += shown != name

    def approve_spawn(self, turns, shown):
        """An agent may do its work again, in the place of the agent whose turns are `shown`."""
        self._repeats.update(use.name for uses in turns for use in uses)
        self._replaced.update(use.name for uses in shown for use in uses if turns != shown)

    def reuse(self, name, result):
        """The execution called `name` now belongs to another call, so its own may run again."""
        self._repeats[name] += 1
        for stamp in STAMP.findall(str(result)):
            self.executions[stamp].vouched = True

    def keep(self, result):
        for stamp in STAMP.findall(str(result)):
            self.executions[stamp].kept = True

    def decide_for_tool(self, tool, kind, verdict, version):
        self._standing.add((tool, kind, verdict, version))

    def _stands(self, caller, kind, verdict):
        return (caller.tool, kind, verdict, self.version) in self._standing

    def supply(self, kind, text):
        """A result that a person makes up."""
        execution = self._add(Caller(kind, "", "", text))
        execution.vouched = True
        return self.finish(execution)

    def ask(self, current, caller):
        current.requests[caller.name] += 1
        current.callers[caller.text] = caller
        most = max(self._most_asked[caller.name], current.requests[caller.name])
        self._most_asked[caller.name] = 1 if caller.kind == "keyed" else most
        self._first_asked.setdefault((self.run, caller.text), next(self._ticks))
        if caller.kind in EFFECTS:
            self._live_effects[self.run, caller.identity] = caller
            if caller.handling:
                self.handle_with_an_effect(caller)

    def handle_with_an_effect(self, caller):
        self._spared_by_handlers.add(caller.spared)
        self._first_handling = min(self._first_handling, self.run)

    def start(self, current, caller):
        """A step, tool or model request begins."""
        earlier = self._by_name[caller.name]
        if caller.kind in ONCE:
            self._check_repeat(caller, earlier)
        for other in earlier:
            same = (other.caller.identity, other.caller.text) == (caller.identity, caller.text)
            if same and caller.identity and other.stamp in self.recorded and not self.revised:
                self.fail("paid again", f"{caller.text} was recorded as {other.stamp}")
        if usable := self.usable(caller):
            self.fail("paid again", f"nothing has changed for {caller.text} since {usable.stamp}")
        if caller.kind in EFFECTS and caller.position > len(self._settled):
            self._settled = current.trace[: caller.position]
        execution = self._add(caller)
        if (
            caller.kind in ("idempotent", "shared")
            and self._first_handling < self._may_have_retried
        ):
            execution.restores = tuple(e for e in earlier if e.caller.request == caller.request)
        earlier.append(execution)
        return execution

    def _check_repeat(self, caller, earlier):
        name = caller.name
        if len(earlier) >= self._most_asked[name] + self._repeats[name]:
            reworded = all(other.caller.text != caller.text for other in earlier)
            if reworded and self._replaced[name]:
                self._replaced[name] -= 1
            elif not self._stands(caller, "repeat", "approve"):
                self.fail("repeated", f"{caller.text} ran again without a gate")
            self._repeats[name] += 1
        if caller.kind == "approved" and len(earlier) >= self._approvals[name]:
            if not self._stands(caller, "approval", "approve"):
                self.fail("repeated", f"{caller.text} ran without approval")
            self._approvals[name] += 1

    def usable(self, caller):
        """An execution that the call must reuse, since nothing that it depends on has changed."""
        by_request = caller.kind in ("model", "pure")
        if caller.kind in ("shared", "keyed") or not caller.has_a_fixed_key:
            return None
        for other in reversed(self._by_name[caller.name]):
            before = other.caller
            alike = caller.seen is not None and before.seen in (None, caller.seen)
            if before.request == caller.request and (by_request or alike):
                if not by_request and before.past != caller.past:
                    return None
                good = other.stamp in self.recorded and not other.failed
                fresh = not self._outdated(caller, other) and before.items == caller.items
                safe = by_request or not self._may_be_void(caller, other)
                return other if good and fresh and safe else None
        return None

    def _may_be_void(self, caller, execution):
        may_be_undone = self._first_handling < self._may_have_retried
        if caller.kind in EFFECTS and may_be_undone and not self._is_spared(execution):
            return True

        def overwrites(run, other):
            """An effect ran in another branch, in a run that had not come to this call."""
            asked = self._first_asked.get((run, caller.text), math.inf)
            return asked > self._first_asked[run, other.text]

        return any(
            run > execution.run
            and (run, identity) != (self.run, caller.identity)
            and (other.may_be_related_to(caller) or caller.handling or overwrites(run, other))
            for (run, identity), other in self._live_effects.items()
        )

    def _is_spared(self, execution):
        """Whether all that was called under an exception was for other items of a later fork."""
        return all(execution.stamp in spared for spared in self._spared_by_handlers)

    def _add(self, caller):
        stamp = f"x{len(self.executions)}#"
        self.executions[stamp] = Execution(caller, stamp, self.run, next(self._ticks))
        return self.executions[stamp]

    def finish(self, execution, failed=False):
        execution.finished, execution.failed = next(self._ticks), failed
        self.troubled |= failed
        if execution.caller.kind == "model" and not failed:
            self._spent += REPLY_TOKENS
            if self._spent > self.budget:
                self.fail("overspent", f"{self._spent} tokens under a budget of {self.budget}")
        return execution.stamp

    def observe(self, current, identity, outcome):
        """The workflow learns something. Without a revision, every pass learns the same."""
        at, event = len(current.trace), (identity, outcome)
        current.trace.append(event)
        if at < len(self._settled):
            if self._settled[at] != event:
                self.fail("replayed differently", f"{self._settled[at]} became {event}")
        elif not self.revised:
            self._settled.append(event)

    def rest(self, current, status):
        """The pass ended or parked, so all that it saw must hold from now on."""
        if len(current.trace) < len(self._settled):
            self.fail("replayed differently", f"{self._settled[len(current.trace)]} never came")
        self._settled = list(current.trace)
        for caller in current.waiting if status == "cancelled" else ():
            if caller.cleanup and caller.kind in EFFECTS:
                self.fail("skipped", f"the run ended before its cleanup {caller.text}")
        for other in self.executions.values() if status == "completed" else ():
            if other.caller.text not in current.callers:
                for stamp in sorted(other.caller.undoes & current.received):
                    if self._can_be_undone(self.executions[stamp]):
                        self.fail("stale", f"the run relied on {stamp}, which {other.stamp} undid")

    def check_repeat_gate(self, current, text, shown):
        """A parked run waits at a `repeat` gate for `text`. `shown` is the earlier result."""
        caller = current.callers.get(text)
        if not self.revised and not (caller and caller.kind == "keyed"):
            self.fail("needless gate", f"{text} met a repeat gate, and nothing was revised")
        if caller and (usable := self.usable(caller)):
            self.fail("needless gate", f"nothing has changed for {text} since {usable.stamp}")
        for stamp in STAMP.findall(str(shown))[:1] if caller and caller.kind == "keyed" else ():
            other = self.executions[stamp].caller
            if other.kind == "keyed" and other.name not in ("", caller.name):
                self.fail("needless gate", f"{text} was asked about another key")

    def receive(self, current, caller, stamp):
        """The workflow gets `stamp` as the result, or the failure, of `caller`."""
        execution, twice = self.executions[stamp], stamp in current.received
        current.received.add(stamp)
        if stamp not in self.recorded and not (caller.kind == "ask" and stamp in self.decided):
            self.fail("not durable", f"{caller.text} saw {stamp} before the store had it")
        if execution.run < self.run and not (execution.vouched or execution.kept):
            self._live_effects.pop((self.run, caller.identity), None)
        if execution.vouched and caller.kind != "ask":
            return
        if undoing := self._undoing(execution):
            self.fail("stale", f"{caller.text} got {stamp}, although {undoing.stamp} undid it")
        if caller.kind == "keyed":
            if execution.caller.name != caller.name:
                self.fail("misplaced", f"{caller.text} got the result of {execution.caller.text}")
            if not execution.kept and (repeat := self._done_again(execution, caller)):
                self.fail("skipped", f"{caller.text} got {stamp}, which came before {repeat}")
            return
        if (execution.caller.kind, execution.caller.text) != (caller.kind, caller.text):
            self.fail("misplaced", f"{caller.text} got the result of {execution.caller.text}")
        if caller.kind not in ("model", "ask") and execution.caller.request != caller.request:
            self.fail("misplaced", f"{caller.text} got the result of another function")
        if twice:
            self.fail("misplaced", f"{stamp} went to two calls of {caller.text}")
        if execution.kept or any(x[:3] == (caller.tool, "repeat", "reuse") for x in self._standing):
            execution.kept = True
            return
        known = execution.caller if execution.caller.identity else caller
        if self._homes.setdefault(stamp, known.items) != caller.items:
            self.fail("misplaced", f"{stamp} of {self._homes[stamp]} went to {caller.items}")
        if execution.failed and execution.run < self.retried and caller.flaky:
            self.fail("not retried", f"{caller.text} got the old failure {stamp}")
        why = self._outdated(caller, execution)
        if caller.kind not in ("model", "ask", "pure"):
            why = why or self._changed(current, caller, execution)
        if why:
            self.fail("stale", f"{caller.text} got {stamp}, although {why}")

    def _done_again(self, cleanup, caller):
        """An effect before `caller` that does again what `cleanup` undid."""
        undone = (self.executions[stamp] for stamp in cleanup.caller.undoes)
        names = {other.caller.name for other in undone if self._can_be_undone(other)}
        for other in map(self.executions.get, sorted(caller.after - caller.spared)):
            if other.caller.name in names and other.run > cleanup.run and not other.vouched:
                return other.stamp
        return None

    def _outdated(self, caller, execution):
        if caller.kind in ("read", "constant") and execution.run < self.rechecked:
            return "reads were rechecked"
        label = "agents" if caller.tool.endswith("_tool") else caller.tool
        if execution.run < max(self.redone[caller.tool], self.redone[label]):
            return "it was to be redone"
        return ""

    def _can_be_undone(self, execution):
        namesakes = self._by_name[execution.caller.name]
        exempt = execution.failed or execution.vouched or any(x.caller.handling for x in namesakes)
        return execution.caller.kind in EFFECTS and not exempt

    def _undoing(self, execution):
        """A cleanup that followed an effect, in a run whose failures have since been retried."""
        if execution.run >= self.retried or not self._can_be_undone(execution):
            return None
        for other in self.executions.values():
            if other.run < self.retried and execution.stamp in other.caller.undoes:
                return other
        return None

    def _changed(self, current, caller, execution):
        before = execution.caller
        if before.note != caller.note:
            return "the body left it something else"
        if None not in (before.seen, caller.seen) and before.seen != caller.seen:
            return f"it followed {sorted(before.seen)} and now follows {sorted(caller.seen)}"
        reply = caller.kind == "read" and self.executions.get(caller.asked_by)
        if reply and reply.finished > execution.started:
            return f"the newer reply {reply.stamp} asks for it"
        for stamp in sorted(caller.after):
            effect = self.executions[stamp]
            if min(e.finished for e in (effect, *effect.restores)) > execution.started:
                return f"it must follow {stamp}"
        if gone := before.after - current.received:
            for stamp in current.received:
                gone -= {e.stamp for e in self.executions[stamp].restores}
            if gone:
                return f"it followed {sorted(gone)}, which no longer come first"
        for other in self.executions.values():
            if other.caller.kind in EFFECTS and other.caller.identity and other.run > execution.run:
                asked = self._first_asked.get((other.run, caller.text), math.inf)
                voids = not other.restores or self._is_of_the_undone_world(execution, other)
                if asked > other.started and voids and other.caller.is_related_to(before):
                    return f"{other.stamp} overtook it"
        return ""

    def _is_of_the_undone_world(self, execution, restoring):
        """Whether it is a cleanup of what `restoring` puts back, or ended after one had begun."""
        if execution.run >= self.retried:
            return False
        if execution.caller.cleanup and execution.caller.kind in EFFECTS:
            return True
        restored = max(restoring.restores, key=lambda other: other.started)
        return any(
            restored.stamp in other.caller.undoes and other.started < execution.finished
            for other in self.executions.values()
        )
