// Building the page. Strings become text nodes; nothing here or elsewhere parses HTML.

/** `h("a.big", { href }, "text", child)`. Children that are false or missing are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value || value === 0) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(rest));
  return element;
}

const present = (children) => children.flat(Infinity).filter(Boolean);

/** Replace the children, keeping the focus on the element with the same `data-key`. */
export function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...present(children));
  if (focused) {
    parent.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  }
}

const drawn = new WeakMap();
let pressed = null;
addEventListener("pointerdown", ({ target }) => (pressed = target));
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (pressed = null));

/** Fill only when `state` has changed, so that selections and scrolling survive a refresh. */
export function draw(parent, state, render) {
  const key = JSON.stringify(state);
  // Replacing what is being pressed would swallow the click. The next refresh catches up.
  if (drawn.get(parent) === key || (pressed && parent.contains(pressed))) return;
  drawn.set(parent, key);
  fill(parent, render());
}

/** Keep one child per item, untouched while its key stays, so that half-typed text survives. */
export function keyed(parent, items, keyOf, render) {
  const wanted = new Map(items.map((item) => [keyOf(item), item]));
  for (const child of [...parent.children]) {
    if (!wanted.delete(drawn.get(child))) child.remove();
  }
  for (const [key, item] of wanted) drawn.set(parent.appendChild(render(item)), key);
}

const ICONS = {
  runs: "M3 5h8M6 10h11M4 15h7",
  inbox: "M3 11l2-7h10l2 7v5H3zM3 11h4l1 2h4l1-2h4",
  agents: "M4 4h12a1 1 0 011 1v8a1 1 0 01-1 1H9l-4 3v-3H4a1 1 0 01-1-1V5a1 1 0 011-1z",
  theme: "M10 3a7 7 0 100 14 7 7 0 000-14zM10 3v14M10 7l5-1M10 11l7-1M10 15l5-1",
  out: "M8 4H4v12h4M9 10h8M14 7l3 3-3 3",
  plus: "M10 4v12M4 10h12",
  resume: "M6 4l10 6-10 6z",
  check: "M4 10.5l4 4 8-9",
};

export function icon(name) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const svg = make("svg");
  svg.setAttribute("viewBox", "0 0 20 20");
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(make("path")).setAttribute("d", ICONS[name]);
  return svg;
}

export const pill = (status, text = status) => h("span.pill", { "data-tone": status }, text);
export const button = (style, onclick, ...label) =>
  h(`button${style}`, { type: "button", onclick }, ...label);
export const empty = (title, ...advice) => h(".empty", h("strong", title), h("p", ...advice));
export const card = (title, tools, ...body) =>
  h("section.card", h("header", h("h2", title), tools), ...body);
export const pageHead = (title, about, ...tools) =>
  h("header.page-head", h("", h("h1", title), h("p.muted", about)), h(".actions", tools));

/** A row of buttons of which one is chosen. `options` are `[value, label]`. */
export function choice(label, options, chosen, onChoose) {
  const group = h(".choice", { role: "group", "aria-label": label });
  for (const [value, text] of options) {
    const option = button("", () => (press(option), onChoose(value)), text);
    option.ariaPressed = value === chosen;
    group.append(option);
  }
  const press = (option) => [...group.children].forEach((b) => (b.ariaPressed = b === option));
  return group;
}

export function toast(text, tone = "completed") {
  const note = h(".toast", { "data-tone": tone }, text);
  document.getElementById("toasts").append(note);
  setTimeout(() => note.remove(), tone === "failed" ? 8000 : 3500);
}

/** A form that runs `submit` once at a time, and shows what it throws. */
export function form(submit, ...children) {
  const problem = h("p.problem", { role: "alert" });
  const element = h("form", children.slice(0, -1), problem, children.at(-1));
  element.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (element.ariaBusy) return;
    [element.ariaBusy, problem.textContent] = [true, ""];
    try {
      await submit(event.submitter?.value);
    } catch (error) {
      problem.textContent = error.message;
    }
    element.ariaBusy = null;
  });
  element.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) element.requestSubmit();
  });
  return element;
}

/** A modal form, which closes once `submit` has succeeded. */
export function dialog(title, action, submit, ...body) {
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() });
  const close = () => element.close();
  const buttons = h("footer.actions", button("", close, "Close"), h("button.primary", action));
  element.append(form(() => submit().then(close), h("h2", title), body, buttons));
  document.body.appendChild(element).showModal();
}
