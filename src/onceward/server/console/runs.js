// The list of runs, and starting one.

import { get, may, post, query, refresher } from "./api.js";
import { button, choice, dialog, draw, empty, fill, h, icon, pageHead, pill } from "./dom.js";
import { budgetField, fields, labelled } from "./fields.js";
import { count, elapsed, short, spend, summary, when } from "./format.js";

const PAGE = 50;
const STATUSES = [
  "running",
  "parked",
  "queued",
  "completed",
  "failed",
  "diverged",
  "cancelled",
  "superseded",
];
const capital = (word) => word[0].toUpperCase() + word.slice(1);

export async function runsPage({ root, signal, search }) {
  const workflows = await get("workflows");
  const filter = Object.fromEntries(
    ["status", "workflow", "before"].map((k) => [k, search.get(k) ?? ""]),
  );
  const link = (changes) => `#/runs?${query({ ...filter, ...changes })}`;
  function narrow(changes) {
    Object.assign(filter, changes, { before: "" });
    history.replaceState(null, "", link());
    refresh();
  }
  const names = new Set([...workflows.map(({ name }) => name), filter.workflow].filter(Boolean));
  const picker = h(
    "select",
    { "aria-label": "Workflow", onchange: () => narrow({ workflow: picker.value }) },
    h("option", { value: true }, "All workflows"),
    [...names].map((name) => h("option", { selected: name === filter.workflow }, name)),
  );
  const statuses = [["", "All"], ...STATUSES.map((status) => [status, capital(status)])];
  const [list, pager] = [h(".card.flush"), h(".actions")];
  const canStart = may("operate") && workflows.length > 0;
  fill(
    root,
    pageHead(
      "Runs",
      "Newest first, updated as they go.",
      canStart && button(".primary", () => startDialog(workflows), icon("plus"), "Start a run"),
    ),
    h(
      ".filters",
      choice("Status", statuses, filter.status, (status) => narrow({ status })),
      picker,
    ),
    list,
    pager,
  );
  async function load() {
    const found = await get("runs", { ...filter, limit: PAGE + 1, brief: true });
    const runs = found.slice(0, PAGE);
    for (const { workflow } of runs) {
      if (!names.has(workflow)) picker.append(h("option", workflow));
      names.add(workflow);
    }
    const filtered = Object.values(filter).some(Boolean);
    draw(list, [filtered, runs, runs.map(elapsed)], () => {
      if (runs.length) return table(runs);
      if (filtered) return empty("No runs match", "Try another status or workflow.");
      return empty(
        "No runs yet",
        "Start one here, through the API, or with ",
        h("code", "onceward run"),
        ".",
      );
    });
    const older = found.length > PAGE && link({ before: runs.at(-1).id });
    draw(pager, [filter.before, older], () => [
      filter.before && h("a.button", { href: link({ before: "" }) }, "Newest"),
      older && h("a.button", { href: older }, "Older"),
    ]);
  }
  const refresh = refresher(signal, load, 1500);
}

function table(runs) {
  const head = h(
    "tr",
    h("th", "Run"),
    h("th", "Status"),
    h("th.wide", "Started"),
    h("th.wide.number", "Duration"),
    h("th.number", "Paid"),
    h("th.wide.number", "Reused"),
  );
  return h("table.runs", h("thead", head), h("tbody", runs.map(row)));
}

function row(run) {
  const note = run.gates.length ? `${count(run.gates.length, "gate")} open` : run.error?.message;
  return h(
    "tr",
    h(
      "td",
      h("a", { href: `#/runs/${run.id}`, "data-key": run.id }, run.workflow),
      h("code.id", short(run.id)),
      run.resumed_from && h("span.tag", "resume"),
      h("small", summary(run.arguments)),
    ),
    h("td", pill(run.status), h("small", note ?? run.waiting)),
    h("td.wide.muted", when(run.created_at)),
    h("td.wide.number", elapsed(run)),
    h("td.number", spend(run.usage)),
    h(`td.wide.number${run.saved.requests ? ".saved" : ""}`, spend(run.saved)),
  );
}

function startDialog(workflows) {
  let form;
  const [slot, budget] = [h(".fields"), budgetField()];
  const picker = h(
    "select",
    { onchange: choose },
    workflows.map(({ name }) => h("option", name)),
  );
  function choose() {
    const { description, arguments_schema } = workflows[picker.selectedIndex];
    form = fields(arguments_schema);
    fill(slot, description && h("p.muted", description), form.element);
  }
  // One key for the dialog, so that trying again after a lost answer starts nothing twice.
  const idempotency_key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  async function start() {
    const workflow = workflows[picker.selectedIndex].name;
    const body = { workflow, arguments: form.read(), budget: budget.read(), idempotency_key };
    location.hash = `#/runs/${(await post("runs", body)).id}`;
  }
  choose();
  dialog("Start a run", "Start", start, labelled("Workflow", picker), slot, budget.element);
}
