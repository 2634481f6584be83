// An agent's turns.

import { h } from "./dom.js";
import { spend } from "./format.js";

const FOLDED_OVER = 1500;
const SPEAKERS = {
  system: "Instructions",
  user: "Prompt",
  reasoning: "Reasoning",
  call: "Calls",
  result: "Result of",
};

/** Long text is put in the page only when it is unfolded. */
function folded(text) {
  const body = h("pre", text.slice(0, FOLDED_OVER));
  if (text.length <= FOLDED_OVER) return body;
  const onclick = () => ((body.textContent = text), more.remove());
  const more = h(
    "button.quiet",
    { onclick },
    `Show all ${text.length.toLocaleString("en")} characters`,
  );
  return [body, more];
}

export function turnView({ role, text, name, is_error, reused, usage }, speakers = SPEAKERS) {
  const tool = role === "call" || role === "result";
  return h(
    `.turn.${role}${is_error ? ".error" : ""}`,
    h(
      "header",
      speakers[role] ?? SPEAKERS[role] ?? (name || "Reply"),
      tool && h("code", name),
      is_error && h("span.tag", { "data-tone": "failed" }, "error"),
      reused && h("span.tag", { "data-tone": "reused" }, "reused"),
      usage && h("span.number", spend(usage)),
    ),
    folded(text),
  );
}

/** Make a change, and stay at the bottom of `box` if that is where the reader was. */
export function pinned(box, change) {
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}
