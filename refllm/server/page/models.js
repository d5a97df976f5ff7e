// The server's models, and the chosen one. The list is polled, since the server may stop or restart at any time.
import { getJson } from "./api.js";
import { byId, element, patch } from "./dom.js";
import { clearNotice, notify } from "./notices.js";
import { askForKey, showDefaults } from "./settings.js";

const POLL_MS = 4000;

const select = byId("model");
let models = [];
let wanted = null; // the open conversation's model, which this server may not have
let described = null; // the entry whose defaults are on show
let nRefreshes = 0;

export const connection = new EventTarget(); // fires "up" each time that the server answers

const isLoaded = (model) => Boolean(model?.meta);
const chats = (model) => model.architecture?.output_modalities.includes("text") ?? true;
const chosen = () => models.find(({ id }) => id === wanted) ?? models.find(isLoaded) ?? models[0];

export const chosenModel = () => chosen()?.id ?? wanted;

// Of a model that is not loaded, the server cannot tell yet.
export const takesImages = () => chosen()?.architecture?.input_modalities.includes("image") ?? true;

export function wantModel(name) {
  wanted = name ?? chosenModel();
  draw();
  return refreshModels();
}

export async function refreshModels() {
  const number = ++nRefreshes;
  const isLatest = () => number === nRefreshes;
  try {
    const { data } = await getJson("v1/models");
    if (!isLatest()) return;
    models = data.filter(chats);
    wanted ??= chosenModel(); // or the choice would follow whatever other clients load
    draw();
    if (models.length) clearNotice("server");
    else notify("server", "The server has no chat model. Put a GGUF file in the folder of --models-dir.");
    connection.dispatchEvent(new Event("up"));
    await refreshDefaults();
  } catch (error) {
    if (!isLatest()) return;
    described = null;
    notify("server", error.message, error.status === 401 ? { "Enter the key": askForKey } : {});
  }
}

// Asking for /props loads a model and keeps it awake, so it is done once for each load, and never before it.
async function refreshDefaults() {
  const model = chosen();
  const entry = JSON.stringify(model);
  if (entry === described) return;
  const props = isLoaded(model) ? await getJson(`props?model=${encodeURIComponent(model.id)}`) : null;
  if (entry !== JSON.stringify(chosen())) return;
  showDefaults(props?.default_generation_settings.params ?? {});
  described = entry;
}

function draw() {
  const model = chosen();
  patch(select, models.map(({ id }) => element("option", { value: id }, [id])));
  if (model && select.value !== model.id) select.value = model.id;
  select.hidden = !model;
  byId("context").textContent = isLoaded(model) ? `context ${model.meta.n_ctx}` : (model?.status?.value ?? "");
  byId("attach").hidden = !model || !takesImages();
}

async function poll() {
  if (!document.hidden) await refreshModels();
  setTimeout(poll, POLL_MS);
}

setTimeout(poll, POLL_MS);
addEventListener("focus", refreshModels);
byId("settings").elements.key.onchange = refreshModels;
