// Stream the model's answer into a reply, saving it as it grows.
import { postForEvents } from "./api.js";
import { newVersion } from "./conversation.js";
import { chosenModel, refreshModels } from "./models.js";
import { requestFields, systemPrompt } from "./settings.js";
import { compactToken } from "./tokens.js";
import { turnsOf } from "./turns.js";

const SAVE_EVERY_MS = 500; // and one more for each token, since a longer reply takes longer to save
const REFUSALS = [400, 413];

// Answer the question: with a new version of its reply, if it has one.
export async function answer(conversation, question) {
  if (conversation.running) return;
  const reply = replyTo(conversation, question);
  const controller = new AbortController();
  // Stored as unfinished, which is the truth if the tab closes before the end.
  const version = newVersion({ model: chosenModel(), ending: "unfinished" });
  conversation.running = { reply, progress: "Waiting…", stop: () => controller.abort() };
  Object.assign(reply, { error: "", refused: false });
  conversation.setSummary({ model: version.model });
  conversation.put(reply);
  try {
    await stream(conversation, version, controller.signal);
  } catch (error) {
    if (controller.signal.aborted) {
      version.ending = "stopped";
    } else {
      reply.error = error.message;
      reply.refused = REFUSALS.includes(error.status) && !reply.versions.length;
    }
  }
  conversation.running = null;
  conversation.saveMessage(reply);
  conversation.announce(reply.id);
  refreshModels();
}

function replyTo(conversation, question) {
  const next = conversation.after(question);
  if (next?.role === "assistant") return next;
  const id = next ? (question.id + next.id) / 2 : question.id + 1;
  return { id, role: "assistant", versions: [], shown: 0 };
}

async function stream(conversation, version, signal) {
  const { running } = conversation;
  const { reply } = running;
  const body = {
    ...requestFields(),
    model: version.model,
    messages: turnsOf(conversation.before(reply), systemPrompt()),
    stream: true,
    timings_per_token: true,
    return_progress: true,
  };
  let nextSave = 0;
  for await (const chunk of postForEvents("v1/chat/completions", body, signal)) {
    const progress = chunk.prompt_progress;
    running.progress = progress ? `Reading the prompt: ${progress.processed} of ${progress.total} tokens` : "";
    extend(version, chunk);
    // Until there is something to show, an earlier version stays in view.
    const hasBegun = version.content || version.reasoning || chunk.choices[0].finish_reason;
    if (hasBegun && !reply.versions.includes(version)) reply.shown = reply.versions.push(version) - 1;
    if (hasBegun && Date.now() > nextSave) {
      conversation.saveMessage(reply);
      nextSave = Date.now() + SAVE_EVERY_MS + version.tokens.length;
    }
    conversation.announce(reply.id);
  }
}

function extend(version, { choices: [choice], model, timings }) {
  version.model = model;
  version.content += choice.delta.content ?? "";
  version.reasoning += choice.delta.reasoning_content ?? "";
  for (const entry of choice.logprobs?.content ?? []) version.tokens.push(compactToken(entry));
  if (timings) {
    const { predicted_n, predicted_per_second, prompt_n, cache_n } = timings;
    version.speed = `${predicted_n} tokens, ${predicted_per_second.toFixed(1)} tokens/s`;
    version.speed += ` · prompt: ${prompt_n} new, ${cache_n} cached`;
  }
  if (choice.finish_reason) version.ending = choice.finish_reason === "length" ? "reached the token limit" : "";
}
