// Cost by agent, phase or model, as stacked bars.

import { card, choice, draw, h } from "./dom.js";
import { compact, dollars, tokens } from "./format.js";

const PARTS = { paid: "live", reused: "reused", lost: "failed" };
const GROUPS = [
  ["by_agent", "Agent"],
  ["by_phase", "Phase"],
  ["by_model", "Model"],
];

export function costCard() {
  const body = h(".chart");
  let [report, group] = [null, "by_agent"];
  const render = () => draw(body, report[group], () => chart(report[group], report.total));
  const tabs = choice("Cost by", GROUPS, group, (value) => ((group = value), render()));
  const element = card("Cost", tabs, body);
  return {
    element,
    update(latest) {
      report = latest;
      element.hidden = !Object.keys(report.by_model).length;
      render();
    },
  };
}

function chart(costs, total) {
  // Dollars would hide the models that have no price.
  const priced = Object.values(total).every((usage) => !usage.unpriced);
  const measure = priced ? (usage) => usage.usd : tokens;
  const show = priced ? dollars : (n) => `${compact(n)} tok`;
  const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
  const parts = Object.keys(PARTS);
  const rows = Object.entries(costs)
    .map(([name, cost]) => [name || "(unnamed)", parts.map((part) => measure(cost[part]))])
    .sort((a, b) => sum(b[1]) - sum(a[1]));
  const longest = Math.max(...rows.map(([, sizes]) => sum(sizes))) || 1;
  const bar = (size, i) =>
    size > 0 &&
    h("i", {
      "data-tone": PARTS[parts[i]],
      title: `${parts[i]}: ${show(size)}`,
      style: { width: `${(size / longest) * 100}%` },
    });
  const used = parts.filter((part) => total[part].requests);
  return [
    rows.map(([name, sizes]) => {
      const label = sizes.map((size, i) => `${parts[i]} ${show(size)}`).join(", ");
      return h(
        ".bar",
        h("span.name", { title: name }, name),
        h("span.stack", { role: "img", "aria-label": label }, sizes.map(bar)),
        h("span.number", show(sum(sizes))),
      );
    }),
    h(
      ".legend",
      used.map((part) =>
        h("span", { "data-tone": PARTS[part] }, `${part} ${show(measure(total[part]))}`),
      ),
    ),
  ];
}
