// The card on which a gate is decided.

import { get, may, post } from "./api.js";
import { button, fill, form, h, icon, keyed, labelled, pill, toast } from "./dom.js";
import { field, fields } from "./fields.js";
import { argumentsView, json, now, short, spelled, valueView, when } from "./format.js";

const PAGE = 100;
export const KINDS = {
  approval: "Approval",
  question: "Question",
  in_doubt: "In doubt",
  repeat: "Repeat",
  budget: "Budget",
};
const DIFFERENCES = {
  tool: "the step or tool",
  arguments: "its arguments",
  data: "the data that its function holds",
  code: "its code",
  history: "what came before it",
  undone: "a later effect may have undone it",
};
export const DONE = { approve: "Approved", deny: "Denied", answer: "Answered", reuse: "Reused" };
/** By gate, what was last sent from here. The run may yet refuse it, and open the gate again. */
const sent = new Map();

export const takesAnAnswer = (kind) => kind === "question" || kind === "budget";

export function verdictsOf({ kind, earlier }) {
  if (takesAnAnswer(kind)) return ["answer", "deny"];
  const unrelated = earlier?.differs.includes("tool") && !earlier.counterpart;
  const reusable = kind === "repeat" && earlier && earlier.outcome !== "unknown" && !unrelated;
  return reusable ? ["approve", "reuse", "deny"] : ["approve", "deny"];
}

/** What became of a gate that is no longer open. */
export function outcomeOf({ decision, expires_at }) {
  if (!decision) return expires_at && expires_at < now() ? "It timed out." : "Its run withdrew it.";
  const { verdict, by, at, reason, arguments: edits, whole_tool } = decision;
  const how = (edits ? ", with edits" : "") + (whole_tool ? ", for every call" : "");
  return [`${DONE[verdict]} by ${by}${how}, `, when(at), reason ? `: ${spelled(reason)}` : "."];
}

export function showGates(list, gates, linked) {
  const key = (gate) => `${gate.id} ${gate.opened_at} ${gate.refusal}`;
  list.querySelector(":scope > p")?.remove();
  const before = [...list.children];
  const drop = (card) => (card.dataset.touched ? explain(card) : card.remove());
  keyed(list, gates.slice(0, PAGE), key, (gate) => gateCard(gate, linked), drop);
  if (gates.length > PAGE) {
    list.append(h("p.muted", `These are the oldest ${PAGE}. More appear as they are decided.`));
  }
  // When a card goes, the next slides under the pointer: a click meant for one must not decide it.
  if (before.some((card) => !card.parentNode)) {
    list.classList.add("shifting");
    setTimeout(() => list.classList.remove("shifting"), 600);
  }
}

/** A card that someone was working on stays, with what they typed, and says what happened. */
async function explain(card) {
  if (card.classList.contains("closed")) return;
  const gate = await get(`gates/${card.dataset.gate}`).catch(({ status }) => status === 404 && {});
  const waits = gate.state === "open" && !(gate.expires_at && gate.expires_at < now());
  if (!gate || waits || card.classList.contains("closed") || !card.dataset.touched) return;
  card.classList.add("closed");
  for (const control of card.querySelectorAll("button, select")) control.disabled = true;
  for (const control of card.querySelectorAll("input, textarea")) control.readOnly = true;
  const dismiss = button("", () => card.remove(), "Dismiss");
  card.append(h(".notice.filters", { role: "status" }, h("p", outcomeOf(gate)), dismiss));
}

function gateCard(gate, linked) {
  const asks = takesAnAnswer(gate.kind);
  const message = gate.message.replace(` (${gate.refusal})`, "");
  const about = h(
    "span.muted",
    gate.label && `${spelled(gate.label)} · `,
    linked && [h("a", { href: `#/runs/${gate.run_id}` }, `run ${short(gate.run_id)}`), " · "],
    when(gate.opened_at),
    gate.expires_at && [" · expires ", when(gate.expires_at)],
  );
  return h(
    "article.card.gate",
    {
      "aria-label": `${KINDS[gate.kind]}: ${gate.tool}`,
      "data-gate": gate.id,
      tabindex: "-1",
      oninput: ({ currentTarget }) => (currentTarget.dataset.touched = true),
    },
    h("header", pill("waiting", KINDS[gate.kind]), !asks && h("h2.mono", gate.tool), about),
    message !== `${gate.tool} needs approval.` && h("p.message", spelled(message)),
    gate.refusal && h("p.problem", { role: "alert" }, spelled(gate.refusal)),
    gate.kind === "repeat" && gate.earlier && differencesView(gate),
    !asks && callsView(gate),
    may("approve") ? controls(gate, asks) : h("p.muted", "Deciding takes the approve role."),
  );
}

export const changedArguments = ({ earlier, arguments: values }) =>
  Object.keys({ ...values, ...earlier.arguments }).filter(
    (name) => json(values[name]) !== json(earlier.arguments[name]),
  );

export function differencesView(gate, detailed = true) {
  const { earlier, arguments: values } = gate;
  // A gate of format 1 does not list what differs, so only its arguments can be compared.
  const same = json(values) === json(earlier.arguments);
  const differs = earlier.tool || same ? earlier.differs : ["arguments"];
  const details = detailed
    ? { tool: earlier.tool, arguments: changedArguments(gate).join(", ") }
    : {};
  const words = differs.map(
    (what) => DIFFERENCES[what] + (details[what] ? ` (${spelled(details[what])})` : ""),
  );
  return h(
    "p.message",
    words.length > 0 && [h("strong", "What differs: "), `${words.join(", ")}. `],
    !differs.includes("arguments") && "The arguments are the same.",
  );
}

function callsView({ earlier, kind, arguments: values }) {
  if (!earlier || kind !== "repeat") return argumentsView(values);
  const outcome =
    earlier.outcome === "unknown" ? "its outcome is unknown" : `it ${earlier.outcome}`;
  return h(
    ".pair",
    h("", h("h3", "This call"), argumentsView(values)),
    h(
      "",
      h("h3", `In run ${short(earlier.run_id)}, where ${outcome}`),
      argumentsView(earlier.arguments),
      earlier.outcome !== "unknown" && valueView(earlier.result),
    ),
  );
}

function controls(gate, asks) {
  const slot = h("");
  const draft = gate.refusal ? sent.get(gate.id) : undefined;
  const editable = ["approval", "repeat"].includes(gate.kind);
  const every = h("input", { type: "checkbox" });
  const scope =
    editable && h("label.check", every, `The same for every ${gate.tool} call in this run`);
  const whole = () => ({ whole_tool: every.checked });
  const action = (style, value, ...label) => h(`button${style}`, { value }, label);
  const back = button("", () => show(first), "Back");

  async function decide(verdict, body) {
    const card = slot.closest("article");
    // The gate may leave the list before the answer comes, and that needs no explaining.
    delete card.dataset.touched;
    sent.set(gate.id, body);
    try {
      await post(`gates/${gate.id}/${verdict}`, body);
    } catch (error) {
      card.dataset.touched = true;
      if (error.status !== 409 || !error.code.startsWith("gate.")) throw error;
      return card.isConnected ? explain(card) : toast(error.message, "failed");
    }
    toast(verdict === "answer" ? "Answer sent" : `${DONE[verdict]}${asks ? "" : ` ${gate.tool}`}`);
    const next = card.nextElementSibling?.querySelector("a") ?? card.closest("main");
    next?.focus({ preventScroll: true });
    dispatchEvent(new Event("gateschanged"));
  }

  function show(view) {
    fill(slot, view());
    slot.closest("article").dataset.touched = true;
    slot.querySelector("textarea, input:not([type=checkbox]), select, button").focus();
  }

  const deny = button(".danger", () => show(denying), "Deny…");
  const choosing = () =>
    form(
      (verdict) => verdict && decide(verdict, whole()),
      h(
        ".actions",
        action(
          ".primary",
          "approve",
          icon("check"),
          gate.kind === "approval" ? "Approve" : "Run it again",
        ),
        verdictsOf(gate).includes("reuse") && action("", "reuse", "Reuse the result"),
        editable &&
          Object.keys(gate.arguments).length > 0 &&
          button("", () => show(editing), "Edit…"),
        gate.kind === "in_doubt" && button("", () => show(answering), "Supply its result…"),
        deny,
        scope,
      ),
    );

  function editing() {
    const edits = fields(gate.arguments_schema, gate.arguments, draft?.arguments);
    const submit = () => decide("approve", { arguments: edits.read(), ...whole() });
    return form(
      submit,
      edits.element,
      h("small", "Edits are for this call. If you tick the box, the others run as they are asked."),
      h(".actions", action(".primary", "", "Approve with edits"), back, scope),
    );
  }

  function denying() {
    const reason = h("input");
    return form(
      () => decide("deny", { reason: reason.value, ...whole() }),
      labelled("Reason", reason, "Optional. The model or the workflow is told."),
      h(".actions", action(".danger", "", "Deny"), back, scope),
    );
  }

  function answering() {
    const schema = gate.kind === "budget" ? { type: "number" } : (gate.answer_schema ?? {});
    const name = gate.kind === "budget" ? `New limit, in ${gate.arguments.unit}` : "Answer";
    const answer = field(name, schema, draft?.value, true);
    return form(
      () => decide("answer", { value: answer.read() }),
      answer.element,
      h(".actions", action(".primary", "", "Send answer"), asks ? deny : back),
    );
  }

  const first = asks ? answering : choosing;
  slot.append((draft?.arguments ? editing : draft && "value" in draft ? answering : first)());
  return slot;
}
