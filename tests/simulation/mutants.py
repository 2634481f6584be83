"""The engine with one rule broken on purpose, and the kinds of violation that should show it."""

from msgspec.structs import replace

from onceward.agents.budget import Account
from onceward.agents.named.assignments import Assignment
from onceward.calls import step_calls, steps
from onceward.calls.effects import EffectCall
from onceward.calls.once_per import KeyedCall
from onceward.calls.plain_steps import PlainStep
from onceward.execution.live import LiveExecution
from onceward.execution.preview import CleanupCheck
from onceward.journal.gates import Gates
from onceward.records import Earlier, Usage
from onceward.replay import matching
from onceward.replay.branches import Branch, Forked
from onceward.replay.cleanups import Cleanups
from onceward.replay.executions import Executions
from onceward.replay.index import ReplayIndex
from onceward.replay.replayer import Replayer
from onceward.workflows import branches, context

MUTANTS = {}


def mutant(*kinds, focus=""):
    """`focus` names the statements of the programs that show it soonest."""

    def register(function):
        MUTANTS[function.__name__] = function, kinds, focus.split()

    return register


def after_loading(monkeypatch, change):
    load = ReplayIndex._load

    async def changed(ledger, *args):
        await load(ledger, *args)
        change(ledger)

    monkeypatch.setattr(ReplayIndex, "_load", changed)


@mutant("misplaced", "paid again", focus="map model")
def branches_are_named_by_position(monkeypatch):
    monkeypatch.setattr(context, "name_and_title", lambda item: ("item", ""))


@mutant("misplaced", "replayed differently", focus="model")
def identical_requests_are_one_sample(monkeypatch):
    request = Replayer.request

    def uncounted(self, call, place):
        if call.kind == "model":
            place.branch.counts.pop(call.spec, None)
        return request(self, call, place)

    monkeypatch.setattr(Replayer, "request", uncounted)


@mutant("paid again")
def replies_are_not_reused_after_an_edit(monkeypatch):
    stale = matching._why_stale

    def stricter(ledger, call, record):
        edited = record.run.version != call.site.execution.version
        return "edited" if call.kind == "model" and edited else stale(ledger, call, record)

    monkeypatch.setattr(matching, "_why_stale", stricter)


@mutant("stale")
def history_is_ignored(monkeypatch):
    monkeypatch.setattr(Branch, "receive", lambda *_: None)


@mutant("stale")
def a_join_adds_nothing_to_history(monkeypatch):
    monkeypatch.setattr(Branch, "join", lambda *_: None)


@mutant("stale")
def effects_void_nothing(monkeypatch):
    monkeypatch.setattr(ReplayIndex, "overtake", lambda *_, **__: [])


@mutant("stale")
def reads_are_never_rechecked(monkeypatch):
    def forget(ledger):
        ledger.run = ledger.run.changed(recheck_from=0)

    after_loading(monkeypatch, forget)


@mutant("replayed differently", "diverged", "paid again")
def results_are_released_newest_first(monkeypatch):
    def reverse(ledger):
        for record in ledger.records.values():
            record.rank = (0, -record.seq, 0)

    after_loading(monkeypatch, reverse)


@mutant("replayed differently", "paid again")
def failures_are_retried_before_the_run_ends(monkeypatch):
    def retry(ledger):
        ledger.run = ledger.run.changed(retry_from=ledger.run.created_at)

    after_loading(monkeypatch, retry)


@mutant("not retried")
def failures_are_never_retried(monkeypatch):
    def keep(ledger):
        ledger.run = ledger.run.changed(retry_from=0)

    after_loading(monkeypatch, keep)


@mutant("repeated")
def there_is_no_repeat_gate(monkeypatch):
    for finder in ("under_key", "counterpart", "identical", "stray", "displaced"):
        monkeypatch.setattr(Executions, finder, lambda *_: None)


@mutant("repeated")
def there_is_no_in_doubt_gate(monkeypatch):
    gate = EffectCall.gate
    monkeypatch.setattr(EffectCall, "gate", lambda call: None if call.doubt else gate(call))


@mutant("stale")
def reads_do_not_count(monkeypatch):
    monkeypatch.setattr(Branch, "basis", property(lambda branch: branch.effects))


@mutant("paid again", "needless gate", focus="listing idempotent")
def reads_before_a_fork_count(monkeypatch):
    fork = Branch.__init__

    def inheriting(branch, path="", parent=None):
        fork(branch, path, parent)
        branch.reads = parent.reads if parent else 0

    monkeypatch.setattr(Branch, "__init__", inheriting)


@mutant("paid again", "needless gate", focus="model once")
def replies_count(monkeypatch):
    monkeypatch.setattr(Branch, "basis", property(lambda branch: branch.history))


@mutant("paid again", focus="pure read")
def a_pure_step_depends_on_what_came_before(monkeypatch):
    def follows(call, stored):
        return call.kind == "model" or stored.history == call.history or stored.basis == call.basis

    monkeypatch.setattr(matching, "follows_the_same", follows)


@mutant("stale", focus="model shared")
def a_shared_variable_is_overlooked(monkeypatch):
    identify = step_calls.identify
    monkeypatch.setattr(
        step_calls,
        "identify",
        lambda *args: (replace(identify(*args)[0], version="", keeps_history=False), None),
    )


@mutant("stale", focus="agent")
def a_new_reply_gets_an_old_read(monkeypatch):
    monkeypatch.setattr(EffectCall, "asked_at", property(lambda _: 0, lambda *_: None))


@mutant("misplaced", focus="read")
def steps_of_one_name_are_one_step(monkeypatch):
    monkeypatch.setattr(step_calls, "other_function", lambda *_: "")
    monkeypatch.setattr(step_calls, "edit_between", lambda *_: "")


@mutant("stale")
def redo_is_ignored(monkeypatch):
    def forget(index):
        index.run = index.run.changed(redo_from={})

    after_loading(monkeypatch, forget)


@mutant("stale", focus="compensate once")
def cleanup_undoes_nothing(monkeypatch):
    monkeypatch.setattr(Cleanups, "undoing", lambda *_: None)


@mutant("stale", focus="saga once")
def cleanup_undoes_nothing_in_an_earlier_fork(monkeypatch):
    monkeypatch.setattr(Branch, "take_earlier_forks", lambda _: [])


@mutant("stale", focus="compensate keyed read")
def cleanup_undoes_no_keyed_effect(monkeypatch):
    def overlook(keyed, earlier):
        keyed._call.undone_by = None

    monkeypatch.setattr(KeyedCall, "_if_undone", overlook)


@mutant("skipped", focus="finally approved")
def a_cancelled_run_ends_before_its_cleanup(monkeypatch):
    monkeypatch.setattr(LiveExecution, "is_cleaning_up", False)


@mutant("needless gate", focus="map threaded")
def an_intent_commits_before_its_thread_is_free(monkeypatch):
    prepare, execute = step_calls.StepCall.prepare, step_calls.StepCall.execute

    async def late(call, context):
        await prepare(call, context)
        return await execute(call, context)

    monkeypatch.setattr(step_calls.StepCall, "prepare", EffectCall.prepare)
    monkeypatch.setattr(step_calls.StepCall, "execute", late)


@mutant("repeated", focus="once")
def a_renamed_step_is_a_new_one(monkeypatch):
    monkeypatch.setattr(EffectCall, "_is_gone", lambda *_: False)


@mutant("repeated", focus="parallel once")
def a_position_accounts_for_an_execution(monkeypatch):
    def unless_accounted_for(executions, spec, concerns):
        return identical(executions, spec, lambda x: executions.is_unaccounted(x) and concerns(x))

    identical = Executions.identical
    monkeypatch.setattr(Executions, "identical", unless_accounted_for)
    monkeypatch.setattr(Executions, "displaced", lambda *_: None)


@mutant("needless gate", focus="map once")
def a_reused_execution_still_opens_gates(monkeypatch):
    take = ReplayIndex.take

    def without_closing(index, record):
        intent, record.intent = record.intent, 0
        first_use, record.intent = take(index, record), intent
        return first_use

    monkeypatch.setattr(ReplayIndex, "take", without_closing)


@mutant("repeated", focus="keyed")
def a_key_includes_every_argument(monkeypatch):
    monkeypatch.setattr(PlainStep, "key_of", lambda step, arguments: str(arguments["text"]))


@mutant("repeated")
def a_once_step_runs_inside_any_step(monkeypatch):
    enclosing = steps._enclosing

    def as_once():
        found = enclosing()
        return found and steps.Nested(found.name, "once", found.idempotency_key, found.nested)

    monkeypatch.setattr(steps, "_enclosing", as_once)


@mutant("repeated")
def a_decision_for_a_tool_covers_every_run(monkeypatch):
    def for_ever(gates, gate, stamp, spent):
        found = [
            x
            for key, xs in gates._standing.items()
            if key[:2] == (gate.tool, gate.kind)
            for x in xs
        ]
        return next((x for x in found if x.decision.verdict == "approve"), None)

    monkeypatch.setattr(Gates, "standing", for_ever)


@mutant("misplaced", "stale", focus="map once")
def reuse_in_bulk_takes_any_result(monkeypatch):
    monkeypatch.setattr(Earlier, "unchanged", property(lambda _: True))


@mutant("repeated", focus="spawn")
def an_edited_spawn_asks_nobody(monkeypatch):
    async def harmless(*_):
        return True

    monkeypatch.setattr(Assignment, "is_harmless", harmless)


@mutant("overspent", focus="model")
def a_budget_forgets_earlier_runs(monkeypatch):
    open_account = Account.__init__
    monkeypatch.setattr(Account, "__init__", lambda *args: open_account(*args[:-1], Usage()))


@mutant("replayed differently", "diverged")
def an_early_start_is_not_recorded(monkeypatch):
    monkeypatch.setattr(branches._Fork, "_request_start", branches._Fork._begin)


@mutant("stale", focus="compensate try once read ask")
def only_an_ended_runs_cleanup_undoes_anything(monkeypatch):
    async def never(_):
        return False

    monkeypatch.setattr(CleanupCheck, "misses_a_cleanup", never)


@mutant("stale", focus="saga once")
def cleanup_spares_its_own_item_in_an_earlier_fork(monkeypatch):
    take = Forked.take_earlier
    monkeypatch.setattr(Forked, "take_earlier", lambda forked, item: take(forked, "no item"))


@mutant("needless gate", "paid again", focus="saga once")
def cleanup_undoes_every_item_of_an_earlier_fork(monkeypatch):
    begin = Forked.__init__
    monkeypatch.setattr(Forked, "__init__", lambda forked, parent, _: begin(forked, parent, ()))


@mutant("skipped", focus="saga keyed")
def a_keyed_cleanup_stands_for_a_second_one(monkeypatch):
    monkeypatch.setattr(KeyedCall, "_if_cleanup_is_owed", lambda *_: None)


@mutant("stale", focus="watched_saga idempotent")
def a_restoring_effect_spares_what_followed_the_cleanup(monkeypatch):
    monkeypatch.setattr(Cleanups, "_steps_after_the_first", [])


@mutant("stale", focus="saga map shared")
def a_restoring_effects_result_is_no_part_of_the_history(monkeypatch):
    start = EffectCall.start

    async def without_drift(call, context, *args):
        value = await start(call, context, *args)
        context.record.drift = 0
        return value

    monkeypatch.setattr(EffectCall, "start", without_drift)
