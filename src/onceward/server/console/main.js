// Signing in, the frame around every page, and the routes.

import { agentsPage } from "./agents.js";
import { get, me, refresher, request } from "./api.js";
import { button, empty, fill, form, h, icon, toast } from "./dom.js";
import { labelled } from "./fields.js";
import { inboxPage } from "./gates.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";

const app = document.getElementById("app");
const SECTIONS = [
  ["runs", "Runs", (view) => (view.id ? runPage(view) : runsPage(view))],
  ["inbox", "Inbox", inboxPage],
  ["agents", "Agents", agentsPage],
];
const main = h("main", { tabindex: "-1" });
const brand = () => h(".brand", h("img", { src: "console/icon.svg", alt: "" }), "Onceward");
let session = null;
let page = new AbortController();

async function route() {
  const [path, search] = location.hash.slice(2).split("?");
  const [name, id] = path.split("/");
  page.abort();
  page = new AbortController();
  document.querySelector("dialog")?.close();
  if (name === "signin") {
    history.replaceState(null, "", "#/runs");
    return signIn(id).catch(() => start("That link has been used or has expired."));
  }
  if (!session) return start();
  const [section, , show] = SECTIONS.find(([key]) => key === name) ?? SECTIONS[0];
  for (const link of app.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  const { signal } = page;
  const root = h(".page");
  fill(main, root);
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  try {
    await show({ root, signal, id, search: new URLSearchParams(search) });
  } catch (error) {
    fill(root, empty("This page cannot be shown", error.message));
  }
}

async function signIn(secret) {
  enter(await request("POST", "session", null, { authorization: `Bearer ${secret.trim()}` }));
}

const start = (notice) =>
  get("session").then(enter, (error) => leave(error.status === 401 ? notice : error.message));

function enter(identity) {
  Object.assign(me, identity);
  session?.abort();
  session = new AbortController();
  const badge = h("span.badge");
  const tool = (name, label, onclick) =>
    Object.assign(button(".quiet", onclick, icon(name)), { ariaLabel: label, title: label });
  const links = SECTIONS.map(([key, label]) =>
    h("a", { href: `#/${key}` }, icon(key), label, key === "inbox" && badge),
  );
  const account = h(
    ".account",
    h("", h("strong", me.owner), h("small", `${me.scope} · ${me.role}`)),
    tool("theme", "Switch between light and dark", switchTheme),
    tool("out", "Sign out", () => request("DELETE", "session").finally(leave)),
  );
  const offline = h(".offline-note", "Reconnecting to the server…");
  fill(app, h(".frame", h("aside", brand(), h("nav", links), account), main, offline));
  async function countGates() {
    const open = (await get("gates", { limit: 100 })).length;
    badge.textContent = open > 99 ? "99+" : open || "";
    document.title = `${open ? `(${badge.textContent}) ` : ""}Onceward`;
  }
  const { signal } = session;
  addEventListener("gateschanged", refresher(signal, countGates, 3000), { signal });
  route();
}

function leave(notice) {
  page.abort();
  session?.abort();
  session = null;
  document.querySelector("dialog")?.close();
  const secret = h("input.mono", { type: "password", required: true, autocomplete: "off" });
  const submit = () =>
    signIn(secret.value).catch((error) => {
      throw error.status === 401 ? new Error("That token is unknown, expired or revoked.") : error;
    });
  const advice = [
    "Open the link that ",
    h("code", "onceward serve"),
    " printed, or paste a token from ",
    h("code", "onceward token"),
    ".",
  ];
  const body = form(
    submit,
    brand(),
    h("h1", "Sign in"),
    notice && h("p.problem", notice),
    h("p.muted", advice),
    labelled("Token", secret),
    h("button.primary", "Sign in"),
  );
  fill(app, h("main.signin", h(".card", body)));
  secret.focus();
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = system === "dark" ? "light" : "dark";
  localStorage.oncewardTheme = localStorage.oncewardTheme === other ? "" : other;
  applyTheme();
}

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.oncewardTheme ?? "";
}

addEventListener("hashchange", route);
addEventListener("signedout", () => session && leave("Your session has ended."));
const complain = (error) => error?.code && toast(error.message, "failed");
addEventListener("error", ({ error }) => complain(error));
addEventListener("unhandledrejection", (event) => {
  if (event.reason?.code) event.preventDefault();
  complain(event.reason);
});
applyTheme();
route();
