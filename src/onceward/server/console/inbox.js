// Open gates: a card for each, or one table for many that are alike.

import { get, may, post, refresher } from "./api.js";
import { button, dialog, draw, empty, fill, h, keyed, labelled, pageHead } from "./dom.js";
import { pager, pill, selection, skippedToast } from "./dom.js";
import { count, short, spelled, summary } from "./format.js";
import { changedArguments, differencesView, DONE, KINDS, showGates, takesAnAnswer, verdictsOf } from "./gates.js";

const PAGE = 1000;
const MOST = 5000;
/** This many like gates make a table. */
const ALIKE = 5;
const ACTIONS = { approve: "Approve", reuse: "Reuse", deny: "Deny" };

export async function inboxPage({ root, signal }) {
  const [list, rest] = [gateList(true), h("")];
  const clear = h(".card", empty("Nothing is waiting", "Approvals and questions appear here."));
  const head = pageHead("Inbox", "Calls that wait for a person, oldest first.");
  fill(root, head, list.element, rest);
  async function load() {
    const gates = [];
    for (let size = 0; gates.length === size && size < MOST; size += PAGE) {
      gates.push(...(await get("gates", { limit: PAGE, after: gates.at(-1)?.id })));
    }
    list.update(gates);
    const more = `These are the oldest ${count(MOST, "gate")}. More appear as they are decided.`;
    fill(rest, !gates.length && clear, gates.length >= MOST && h("p.muted", more));
  }
  const refresh = refresher(signal, load, 1500);
  addEventListener("gateschanged", refresh, { signal });
  await refresh.first;
}

const likeness = (gate) =>
  JSON.stringify([gate.kind, gate.tool, gate.in_fork, gate.earlier?.differs, verdictsOf(gate)]);

/** With `linked`, each gate links to its run. */
export function gateList(linked) {
  const [cards, groups] = [h(".gates"), h(".gates")];
  const [tables, opened] = [new Map(), new Set()];
  let latest = [];
  function open(gate) {
    opened.add(gate.id);
    update(latest);
    cards.querySelector(`[data-gate="${gate.id}"]`)?.focus();
  }
  function update(gates) {
    const alike = Map.groupBy((latest = gates), likeness);
    for (const key of tables.keys()) if (!alike.has(key)) tables.delete(key);
    for (const [key, members] of alike) {
      if (members.length >= ALIKE && !tables.has(key)) tables.set(key, table(members[0], open));
      tables.get(key)?.update(members);
    }
    keyed(
      groups,
      [...tables.values()],
      (table) => table,
      (table) => table.element,
    );
    const alone = gates.filter((gate) => opened.has(gate.id) || !tables.has(likeness(gate)));
    showGates(cards, alone, linked);
  }
  return { element: h(".gates", cards, groups), update };
}

function table(first, open) {
  const [title, tools, rows] = [h("span.muted"), h(".actions"), h("")];
  const [chosen, listed] = [selection(render), pager(25)];
  const search = h("input", { type: "search", "aria-label": "Find among these", oninput: render });
  search.placeholder = "Find among these";
  let members = [];

  function confirm(verdict) {
    const [gates, reason] = [chosen.ids(), h("input")];
    async function decide() {
      const done = await post("gates/decide", { verdict, gates, reason: reason.value });
      skippedToast(`${DONE[verdict]} ${count(done.decided.length, "call")}`, done.skipped);
      dispatchEvent(new Event("gateschanged"));
    }
    const what = `${ACTIONS[verdict]} ${count(gates.length, "call")}`;
    const effect = { approve: "Each will run.", reuse: "Each takes its earlier result." }[verdict];
    const body = effect ? h("p.muted", effect) : labelled("Reason", reason, "Optional");
    dialog(`${what} of ${first.tool}?`, what, decide, body);
  }

  function row(gate) {
    const asks = takesAnAnswer(gate.kind);
    const said = spelled(asks ? gate.message : summary(gate.arguments));
    const changed = gate.kind === "repeat" ? changedArguments(gate) : [];
    const before = Object.fromEntries(changed.map((name) => [name, gate.earlier.arguments[name]]));
    return h(
      "li.item",
      may("approve") && chosen.box(gate.id, said),
      h(".mono", said, changed.length > 0 && h("small", ` was ${spelled(summary(before))}`)),
      h(
        "a.id",
        { href: `#/runs/${gate.run_id}`, "data-key": `run ${gate.id}` },
        short(gate.run_id),
      ),
      h("button.quiet", { onclick: () => open(gate), "data-key": `open ${gate.id}` }, "Open"),
    );
  }

  function render() {
    const text = search.value.trim().toLowerCase();
    const has = (gate) => `${gate.message} ${summary(gate.arguments)}`.toLowerCase().includes(text);
    const found = members.filter(has);
    const ids = found.map(({ id }) => id);
    const size = chosen.among(ids);
    // A result is reused in bulk only where the call is the very same.
    const same = first.earlier?.differs.every((what) => what === "code" || what === "history");
    const verdicts = verdictsOf(first).filter((x) => x in ACTIONS && (x !== "reuse" || same));
    const action = (verdict) =>
      h("button", { onclick: () => confirm(verdict), disabled: !size }, `${ACTIONS[verdict]}…`);
    title.textContent = count(members.length, "gate") + (first.in_fork ? ", in forks" : "");
    draw(tools, [ids, size], () => [
      may("approve") && [
        h("label.check", chosen.all(ids), `Select all ${ids.length.toLocaleString("en")}`),
        verdicts.map(action),
        size > 0 && h("span.muted", `${size.toLocaleString("en")} selected`),
      ],
    ]);
    draw(rows, [ids, chosen.ids()], () => listed(found, row));
  }

  const element = h(
    "section.card.gate",
    { "aria-label": `${KINDS[first.kind]}: ${first.tool}` },
    h("header", pill("waiting", KINDS[first.kind]), h("h2.mono", first.tool), title),
    first.kind === "repeat" && first.earlier && differencesView(first, false),
    first.kind === "in_doubt" && h("p.message", "Each was cut short, and may have happened."),
    h(".filters", tools, search),
    rows,
  );
  return { element, update: (latest) => ((members = latest), render()) };
}
