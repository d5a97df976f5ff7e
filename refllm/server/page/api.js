// Requests to the server. A failure is a ServerError, whose message says what happened and what to do.
import { apiKey } from "./settings.js";

const UNREACHABLE = "The server cannot be reached. Check that refllm serve is running.";
const CUT_OFF = "The connection to the server was lost. Check that refllm serve is running, then try again.";

export class ServerError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export const getJson = async (path) => (await request(path)).json();

export async function postJson(path, body) {
  return (await request(path, { method: "POST", body: JSON.stringify(body) })).json();
}

// The server-sent events (SSE) of a streamed reply.
export async function* postForEvents(path, body, signal) {
  const response = await request(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError(CUT_OFF);
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw explained(event.error.code, event.error);
      yield event;
    }
  }
}

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (/[^\x20-\x7e]/.test(apiKey())) {
    throw new ServerError("The API key may have only ASCII characters. Correct it under Settings.", 401);
  }
  if (apiKey()) headers.Authorization = `Bearer ${apiKey()}`;
  const response = await fetch(path, { headers, cache: "no-store", ...options }).catch(() => null);
  if (!response) throw new ServerError(UNREACHABLE);
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy answers in HTML
  throw explained(response.status, body?.error ?? {});
}

function explained(status, error) {
  return new ServerError(advice(status, error), status);
}

function advice(status, { message = `HTTP ${status}`, type, param, n_prompt_tokens, n_ctx }) {
  if (status === 401) {
    return apiKey()
      ? "The API key is wrong. Correct it under Settings."
      : "This server needs an API key. Enter it under Settings.";
  }
  if (type === "exceed_context_size_error") {
    const sizes = n_ctx ? `${n_prompt_tokens} tokens, in a context of ${n_ctx}` : message;
    return (
      `The conversation is too long for the model (${sizes}). ` +
      "Edit or remove messages, start a new chat, or restart the server with a larger -c."
    );
  }
  if (status === 413) return `The conversation is too large to send (${message}). Edit it to remove pictures.`;
  if (status === 503) return `The server is not ready (${message}). Try again in a moment.`;
  if (status !== 400) return `The server could not answer (${message}).`;
  if (param && param !== "messages") return `The server refused a setting (${message}). Change it under Settings.`;
  return `The server refused the request (${message}). Edit or remove the message at fault, or check Settings.`;
}
