// The roster, an agent's conversation, and a box to message it.

import { get, may, me, post, refresher } from "./api.js";
import { button, draw, empty, fill, form, h, pageHead, pill } from "./dom.js";
import { short, when } from "./format.js";
import { showGates } from "./gates.js";
import { pinned, turnView } from "./transcript.js";

const PAGE = 200;
const isBusy = ({ status }) => ["queued", "running", "parked"].includes(status);
const state = ({ status }) => (!status || status === "completed" ? pill("idle") : pill(status));

export function agentsPage({ root, signal, id }) {
  const [roster, none] = [h(".card.roster"), h("")];
  const chat = conversation(() => refresh());
  const layout = h(".agents", { hidden: true }, roster, chat.element);
  fill(
    root,
    pageHead("Agents", `Owned by “${me.owner}”. A message wakes an idle one.`),
    none,
    layout,
  );
  async function load() {
    const agents = await get("agents", { limit: PAGE });
    const chosen = id ? agents.find((agent) => agent.id === id) : agents[0];
    if (id && !chosen && !signal.aborted) {
      // It was released. A fresh page keeps a half-written message from going to another.
      history.replaceState(null, "", "#/agents");
      return dispatchEvent(new Event("hashchange"));
    }
    layout.hidden = !chosen;
    draw(
      none,
      !chosen,
      () =>
        !chosen &&
        h(
          ".card",
          empty("No agents yet", "A workflow starts one with ", h("code", "ctx.spawn"), "."),
        ),
    );
    if (!chosen) return;
    id = chosen.id;
    draw(roster, agents, () => agents.map((agent) => entry(agent, agent === chosen)));
    await chat.show(chosen);
  }
  const refresh = refresher(signal, load, 1000);
  addEventListener("gateschanged", refresh, { signal });
}

function entry(agent, chosen) {
  return h(
    "a",
    { href: `#/agents/${agent.id}`, "data-key": agent.id, "aria-current": chosen && "page" },
    h("strong.name", agent.name),
    state(agent),
    h("small.name", agent.definition, " · ", when(agent.created_at)),
    agent.unread > 0 && h("small.number", `${agent.unread} unread`),
  );
}

function conversation(refresh) {
  const [head, turns, pending, gates] = [h("header"), h(".turns"), h(".turns"), h(".gates")];
  const box = h(
    ".scroll",
    { tabindex: 0, role: "log", "aria-label": "Conversation" },
    turns,
    pending,
    gates,
  );
  const text = h("textarea", {
    rows: 2,
    required: true,
    "aria-label": "Message",
    placeholder: "Write a message",
  });
  /** What was sent from here, shown until the agent has answered it. */
  let sent = [];
  let agent, loaded;

  async function send() {
    const message = text.value;
    await post(`agents/${agent.id}/messages`, { text: message });
    sent.push(message);
    text.value = "";
    refresh();
  }

  async function show(latest) {
    agent = latest;
    const version = `${agent.run_id} ${agent.status}`;
    const speakers = { user: "Message", assistant: agent.name };
    const found = version !== loaded && (await get(`agents/${agent.id}/messages`));
    loaded = version;
    const heard = found ? found.slice(turns.children.length) : [];
    sent = sent.filter((message) => !heard.some((turn) => turn.text.includes(message)));
    const stop = () => post(`agents/${agent.id}/stop`).then(refresh, reportError);
    draw(head, version, () => [
      h(".title", h("h2", agent.name), state(agent)),
      h(
        ".actions",
        agent.run_id && h("a", { href: `#/runs/${agent.run_id}` }, `run ${short(agent.run_id)}`),
        isBusy(agent) && may("operate") && button("", stop, "Stop"),
      ),
    ]);
    pinned(box, () => {
      if (found)
        fill(
          turns,
          found.map((turn) => turnView(turn, speakers)),
        );
      draw(pending, [sent, agent.error], () => [
        sent.map((message) => turnView({ role: "user", text: message }, { user: "Sent" })),
        agent.error && h("p.problem", agent.error.message),
      ]);
      showGates(gates, agent.gates);
    });
  }

  const composer = may("operate") && form(send, h(".composer", text, h("button.primary", "Send")));
  return { element: h("section.card.chat", head, box, composer), show };
}
