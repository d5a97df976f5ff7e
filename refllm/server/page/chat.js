// The conversation: settings in, requests out, replies streamed onto the page.
import { allowImages, contentOf, imagesRead, picture, takeImages } from "./attach.js";
import { byId, element } from "./dom.js";
import { ReplyView } from "./reply.js";

const settings = byId("settings").elements;
const numbers = [...byId("numbers").querySelectorAll("input")];
const input = byId("input");
const messages = recall("sessionStorage", "messages") ?? [];
let running = null; // aborts the reply under way

// Storage can be full or forbidden; the page then only forgets.
function recall(store, name) {
  try {
    return JSON.parse(window[store].getItem(`refllm.${name}`));
  } catch {
    return null;
  }
}

function remember(store, name, value) {
  try {
    window[store].setItem(`refllm.${name}`, JSON.stringify(value));
  } catch {}
}

// The key is kept only as long as the tab: another program may serve this port tomorrow.
function saveSettings() {
  const { key, ...others } = Object.fromEntries(new FormData(byId("settings")));
  remember("localStorage", "settings", others);
  remember("sessionStorage", "key", key);
}

function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("toggle-settings").ariaExpanded = String(shown);
}

async function call(path, options = {}) {
  const key = settings.key.value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options });
  if (response.ok) return response;
  if (response.status === 401) showSettings(true);
  const reason = (await response.json().catch(() => null))?.error?.message ?? `HTTP ${response.status}`;
  throw Object.assign(new Error(reason), { status: response.status });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let text = "", part; !(part = await reader.read()).done; ) {
    const lines = (text + part.value).split("\n");
    text = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection was lost.");
}

function requestBody() {
  const turns = messages.map((m) => ({ role: m.role, content: contentOf(m), reasoning_content: m.reasoning_content }));
  if (settings.system.value.trim()) turns.unshift({ role: "system", content: settings.system.value });
  const body = { messages: turns, stream: true, timings_per_token: true, return_progress: true, top_logprobs: 5 };
  if (settings.model.value) body.model = settings.model.value;
  for (const { name, value } of numbers) if (value !== "") body[name] = Number(value);
  if (settings.thinking.value) body.chat_template_kwargs = { enable_thinking: settings.thinking.value === "on" };
  return JSON.stringify({ ...body, logprobs: body.top_logprobs > 0 });
}

function show(message) {
  const view = message.role === "assistant" ? new ReplyView(message, regenerate) : null;
  const parts = [...(message.images ?? []).map(picture), message.content];
  byId("messages").append(view?.node ?? element("article", { className: "user" }, parts));
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  return view;
}

function redraw(view) {
  const scroller = byId("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  view.draw();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

async function answer() {
  const body = requestBody();
  const message = { role: "assistant", content: "", status: "Waiting…" };
  messages.push(message);
  const view = show(message);
  let frame = null;
  setRunning(new AbortController());
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const chunk of events(response)) {
      view.add(chunk);
      frame ??= requestAnimationFrame(() => {
        frame = null;
        redraw(view);
      });
    }
  } catch (error) {
    if (error.name === "AbortError") message.status += " · stopped";
    else Object.assign(message, { error: error.message, status: "" });
  }
  redraw(view);
  setRunning(null);
  remember("sessionStorage", "messages", messages);
}

function regenerate() {
  if (running) return;
  messages.pop();
  byId("messages").lastElementChild.remove();
  answer();
}

// Nothing is chosen at first, because choosing a model loads it.
async function listModels() {
  const names = (await (await call("v1/models")).json()).data.map((model) => model.id);
  const chosen = settings.model.value || saved.model;
  settings.model.replaceChildren(...names.map((name) => new Option(name)));
  settings.model.value = names.length === 1 ? names[0] : chosen;
  byId("model-choice").hidden = names.length === 1;
  if (settings.model.value) return;
  showSettings(true);
  throw new Error("Choose a model under Settings");
}

async function connect() {
  try {
    await listModels();
    byId("model").textContent = "Loading model";
    const props = await call(`props?model=${encodeURIComponent(settings.model.value)}`);
    const { model_alias, modalities, default_generation_settings: defaults } = await props.json();
    byId("model").textContent = `${model_alias} · context ${defaults.n_ctx}`;
    allowImages(modalities.vision);
    for (const field of numbers) {
      const value = defaults.params[field.name];
      if (value >= 0 && value < 2 ** 32 - 1) field.placeholder = value;
    }
  } catch (error) {
    byId("model").textContent = error.status === 401 ? "Enter the API key under Settings" : error.message;
    if (error.status === 503) setTimeout(connect, 1000);
  }
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  await imagesRead();
  const images = running ? [] : takeImages();
  if (running || !(input.value.trim() || images.length)) return;
  messages.push({ role: "user", content: input.value, images });
  show(messages.at(-1));
  input.value = "";
  answer();
};
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = () => {
  running?.abort();
  messages.length = 0;
  takeImages();
  byId("messages").replaceChildren();
  remember("sessionStorage", "messages", messages);
  input.focus();
};
byId("toggle-settings").onclick = () => showSettings(byId("settings").hidden);
byId("settings").oninput = saveSettings;
settings.key.onchange = connect;
settings.model.onchange = connect;

const saved = { ...recall("localStorage", "settings"), key: recall("sessionStorage", "key") };
for (const field of settings) field.value = saved[field.name] ?? "";
messages.forEach(show);
connect();
