// Form fields from a JSON Schema. The server validates; these only read what was typed.

import { parse } from "./api.js";
import { h } from "./dom.js";
import { json } from "./format.js";

export const labelled = (name, control, hint) =>
  h("label.field", h("span", name), control, hint && h("small", hint));

export function resolve(schema, root) {
  const target = schema?.$ref && root.$defs?.[schema.$ref.split("/").pop()];
  return { ...target, ...schema };
}

/** A control for one value. `read` gives `undefined` when it is left blank. */
export function field(name, schema, initial, required) {
  const options = schema.enum ?? (schema.type === "boolean" ? [true, false] : null);
  const text = schema.type === "string" && !options;
  const line = ["integer", "number"].includes(schema.type);
  const control = options
    ? h(
        "select",
        h("option"),
        options.map((o) => h("option", { value: json(o) }, `${o}`)),
      )
    : h(line ? "input" : "textarea", { rows: 1, spellcheck: `${text}` });
  control.classList.toggle("mono", !text && !options);
  control.required = Boolean(required) && !text;
  if (schema.default !== undefined) control.placeholder = json(schema.default);
  if (initial !== undefined) control.value = text ? initial : json(initial);
  const shown = control.value;
  const kind = text || options ? "" : line ? schema.type : `${schema.type ?? "any value"}, as JSON`;
  return {
    element: labelled(name, control, [schema.description, kind].filter(Boolean).join(" · ")),
    changed: () => control.value !== shown,
    read() {
      if (text) return control.value || required || initial ? control.value : undefined;
      try {
        return control.value.trim() ? parse(control.value) : undefined;
      } catch {
        control.focus();
        throw new Error(`${name} is not ${line ? "a number" : 'JSON. Text needs "quotes"'}.`);
      }
    },
  };
}

/** Controls for an object. `read` gives only what was changed, beside what has to be given. */
export function fields(schema, values) {
  // With a prototype, an argument named `constructor` would seem to have a value.
  const initial = Object.assign(Object.create(null), values);
  const names = Object.keys({ ...schema?.properties, ...initial });
  const missing = (name) => schema?.required?.includes(name) && !(name in initial);
  const controls = names.map((name) => [
    name,
    field(name, resolve(schema?.properties?.[name], schema), initial[name], missing(name)),
  ]);
  return {
    element: h(
      ".fields",
      controls.map(([, control]) => control.element),
    ),
    read() {
      const given = controls.filter(([name, control]) => control.changed() || missing(name));
      const entries = given.map(([name, control]) => [name, control.read()]);
      for (const [name, value] of entries) {
        if (value === undefined) throw new Error(`${name} needs a value.`);
      }
      return Object.fromEntries(entries);
    },
  };
}

export function budgetField() {
  const control = field("Budget in dollars", { type: "number", description: "Optional" });
  return {
    element: control.element,
    read: () => (control.changed() ? { usd: control.read() } : null),
  };
}
