// What the controls do.

import { byId, copyText, recall, remember } from "./dom.js";
import { chosenLanguages, showLanguages, showModels } from "./languages.js";
import { inParts } from "./parts.js";
import { Failure, call, curlLine, hasKey, useDeadline, useKey } from "./request.js";
import {
  addSentences, beginTranslation, clearTranslation, showCurl, showError, showGlossaryNotes, showProgress, showStale,
  showStatus, stepSentence, translationText,
} from "./view.js";

const TYPING_PAUSE_MS = 500;
const MAX_BEAM_SIZE = 16;

let timer;
let latest = new AbortController();
let server = null; // what `/playground/models` said
// The sentences that need no request: those that an edit left alone, or that arrived before a failure.
let kept = { settings: "", results: new Map(), complete: false };

/** Drop the work in progress: its answers would be stale, and the server need not compute them. */
function supersede() {
  clearTimeout(timer);
  latest.abort();
  latest = new AbortController();
  showStale();
  return latest.signal;
}

/** Only with `mayFocus` does a missing key take the focus, since otherwise the user may be typing. */
async function translate({ mayFocus = false } = {}) {
  const signal = supersede();
  const began = performance.now();
  const progress = { curl: "", done: 0, total: 0 };
  try {
    if (!server) await loadModels(signal);
    if (byId("text").value.trim()) {
      await translateText(progress, signal);
      byId("copy-translation").disabled = false;
      const elapsed = performance.now() - began;
      showStatus(false, elapsed < 1000 ? `${Math.round(elapsed)} ms` : `${(elapsed / 1000).toFixed(1)} s`);
    } else {
      showGlossaryNotes({});
      showEnd(progress);
    }
    showError("");
  } catch (failure) {
    if (signal.aborted) return;
    showEnd(progress);
    if (failure.status === 401) return askForKey(mayFocus);
    if (failure.status === 404) server = null; // its models have changed
    showError(failure.message);
  }
}

async function translateText(progress, signal) {
  showStatus(true, "Translating…");
  const model = byId("model").value;
  const given = { model, glossary: byId("glossary").value, beam_size: Number(byId("beam").value) || null };
  const plan = await call("playground/plan", { ...given, ...chosenLanguages(), text: byId("text").value }, signal);
  const { sentences, source, target, terms, edition } = plan;
  Object.assign(progress, { curl: curlLine(model, plan.request, server.needs_key), total: sentences.length });
  showError("");
  showCurl(progress.curl);
  showGlossaryNotes(plan);
  beginTranslation(plan);
  showProgress();

  const settings = JSON.stringify([model, given.beam_size, source, target, terms, edition]);
  const wanted = new Set(settings === kept.settings ? sentences : []);
  kept = { settings, results: new Map([...kept.results].filter(([one]) => wanted.has(one))), complete: false };
  for await (const results of inParts(sentences, { ...given, source, target }, kept.results, signal)) {
    progress.done += results.length;
    addSentences(results);
    showProgress();
  }
  kept.complete = true;
}

/** For work that ends without a whole translation. The sentences that have arrived stay, and can be copied. */
function showEnd({ curl, done, total }) {
  if (!done) clearTranslation();
  byId("copy-translation").disabled = !done;
  showCurl(curl);
  showStatus(false, done ? `Stopped after ${done} of ${total} sentences` : "");
}

async function loadModels(signal) {
  const answer = await call("playground/models", undefined, signal);
  if (byId("key-form").contains(document.activeElement)) byId("text").focus();
  byId("key-form").hidden = true;
  byId("forget-key").hidden = !hasKey();
  if (!answer.models.length) throw new Failure("This server has no translation model loaded.");
  server = answer;
  useDeadline(server.deadline_seconds);
  showModels(server, recall("model"));
  showLanguages(recall("source"), recall("target"));
}

function askForKey(mayFocus) {
  if (hasKey()) showError("The server does not accept this API key. Check it, and enter it again.");
  else showError(byId("text").value.trim() ? "This server needs an API key. Enter one to translate." : "");
  useKey("");
  server = null;
  byId("forget-key").hidden = true;
  byId("key-form").hidden = false;
  if (mayFocus) byId("key").focus();
}

function submitKey(event) {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (!/^[!-~]+$/.test(key)) return showError("An API key has only ASCII letters, digits and signs, and no spaces.");
  useKey(key);
  byId("key").value = "";
  translate({ mayFocus: true });
}

function choose(source, target) {
  showLanguages(source, target);
  for (const id of ["source", "target"]) remember(id, byId(id).value);
  translate();
}

/** The button and Ctrl+Enter go on after a failure, and otherwise ask again, as the model may have been replaced. */
function submit(event) {
  if (!byId("key-form").hidden && byId("key").value.trim()) return submitKey(event);
  event.preventDefault();
  if (kept.complete) kept.results.clear();
  translate({ mayFocus: true });
}

function onCopy(id, text) {
  byId(id).addEventListener("click", async () => {
    const copied = await copyText(text());
    if (!byId(id).disabled) byId(id).textContent = copied ? "Copied" : "Not allowed: select the text";
  });
}

for (let size = 1; size <= MAX_BEAM_SIZE; size++) byId("beam").append(new Option(size, size));
for (const id of ["text", "glossary", "beam"]) {
  byId(id).value ||= recall(id) ?? ""; // a quick typist may be ahead of this script
  byId(id).addEventListener("input", () => {
    remember(id, byId(id).value);
    supersede();
    timer = setTimeout(translate, id === "beam" ? 0 : TYPING_PAUSE_MS);
  });
}
// Another model gets the languages that the user has chosen, and not the last model's defaults.
byId("model").addEventListener("change", () => {
  remember("model", byId("model").value);
  showLanguages(recall("source"), recall("target"));
  translate();
});
for (const id of ["source", "target"]) {
  byId(id).addEventListener("change", () => choose(byId("source").value, byId("target").value));
}
byId("swap").addEventListener("click", () => choose(byId("target").value, byId("source").value));
byId("previous").addEventListener("click", () => stepSentence(-1));
byId("next").addEventListener("click", () => stepSentence(1));
onCopy("copy", () => byId("curl").textContent);
onCopy("copy-translation", translationText);
byId("key-form").addEventListener("submit", submitKey);
byId("forget-key").addEventListener("click", () => {
  useKey("");
  server = null;
  translate({ mayFocus: true });
});
byId("form").addEventListener("submit", submit);
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit(event);
});
translate({ mayFocus: true });
