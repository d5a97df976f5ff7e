// The settings form: what it remembers, and the request fields that it stands for.
import { byId } from "./dom.js";
import { notify } from "./notices.js";
import { showPanel } from "./panels.js";

const VERSION = 1; // 0.1.0 stored the same fields, without a version
const N_ALTERNATIVES = 5;
const RANDOM_SEED = 2 ** 32 - 1;

const form = byId("settings");
const fields = form.elements;
const numbers = [...byId("numbers").querySelectorAll("input")];
const hints = new Map(numbers.map((field) => [field, field.placeholder]));
const stored = recall("localStorage", "settings");

export const apiKey = () => fields.key.value.trim();
export const systemPrompt = () => (fields.system.value.trim() ? fields.system.value : "");

export function askForKey() {
  showPanel("settings");
  fields.key.focus();
}

export function requestFields() {
  const body = { top_logprobs: N_ALTERNATIVES };
  for (const { name, value } of numbers) if (value !== "") body[name] = Number(value);
  body.logprobs = body.top_logprobs > 0;
  if (fields.thinking.value) body.chat_template_kwargs = { enable_thinking: fields.thinking.value === "on" };
  return body;
}

export function showDefaults(defaults) {
  for (const field of numbers) {
    const value = defaults[field.name];
    field.placeholder = value >= 0 && value < RANDOM_SEED ? value : hints.get(field);
  }
}

// Even reading `window.localStorage` throws where storage is forbidden.
export function recall(storage, name) {
  try {
    return JSON.parse(window[storage].getItem(`refllm.${name}`));
  } catch {
    return null;
  }
}

function save() {
  const { key, ...others } = Object.fromEntries(new FormData(form));
  try {
    // The key is kept only as long as the tab: another program may serve this port tomorrow.
    sessionStorage.setItem("refllm.key", JSON.stringify(key));
    if (stored?.version > VERSION) throw new Error("a newer refllm stored its own");
    localStorage.setItem("refllm.settings", JSON.stringify({ version: VERSION, ...others }));
  } catch (error) {
    notify("settings", `These settings will last only until a reload: ${error.message}`);
  }
}

for (const field of fields) field.value = stored?.[field.name] ?? "";
fields.key.value = recall("sessionStorage", "key") ?? "";
form.oninput = save;
form.onsubmit = (event) => event.preventDefault();
