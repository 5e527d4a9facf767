// What the controls do.

import { buildRequest, call, curlLine } from "./request.js";
import { byId, clearPrediction, showCurl, showError, showPrediction, showProgress } from "./view.js";

const TYPING_PAUSE_MS = 500;
const MAX_BEAM_SIZE = 16;
const REFUSED = -1e9; // the score of a text whose tag names none of the model's directions

let timer;
let latest = new AbortController();

/** Drop the request in progress: its answer would be stale, and the server need not compute it. */
function supersede() {
  clearTimeout(timer);
  latest.abort();
  latest = new AbortController();
  return latest.signal;
}

async function translate() {
  const signal = supersede();
  const text = byId("text").value;
  if (!text.trim()) return showNothing("", "");
  showProgress(true, "Translating…");
  let curl = "";
  try {
    if (!byId("model").value) await loadModels();
    const request = buildRequest(byId("model").value, text, byId("glossary").value, Number(byId("beam").value));
    curl = curlLine(request);
    const began = performance.now();
    const headers = { "Content-Type": "application/json" };
    const { predictions } = await call(request.url, { method: "POST", headers, body: request.body, signal });
    if (signal.aborted) return;
    if (!predictions[0].alignments) throw new Error("This model was not written by `keras-transformer export`.");
    // A row that is refused comes back empty, since an error would fail the other rows of its batch.
    if (predictions[0].scores[0] <= REFUSED) throw new Error(await refusal(byId("model").value, signal));
    showPrediction(text, predictions[0]);
    showError("");
    showCurl(curl);
    showProgress(false, `${Math.round(performance.now() - began)} ms`);
  } catch (error) {
    if (!signal.aborted) showNothing(error.message, curl);
  }
}

async function refusal(model, signal) {
  const { metadata } = await call(`v1/models/${encodeURIComponent(model)}/metadata`, { signal });
  if (!metadata.directions?.reads_tags) return "The model found no translation.";
  const listed = metadata.directions.groups.map(({ sources, targets }) => `${sources.join(", ")} to ${targets.join(", ")}`);
  return `Begin with a tag for one of this model's directions, as >>TARGET<< or >>SOURCE:TARGET<<. It has: ${listed.join("; ")}.`;
}

function showNothing(error, curl) {
  clearPrediction();
  showError(error);
  showCurl(curl);
  showProgress(false, "");
}

async function loadModels() {
  const { models } = await call("playground/models");
  if (!models.length) throw new Error("This server has no translation model loaded.");
  byId("model").replaceChildren(...models.map((name) => new Option(name, name)));
  byId("chooser").hidden = models.length === 1;
  byId("only-model").textContent = models.length === 1 ? `Model: ${models[0]}` : "";
}

async function copyCurl() {
  try {
    await navigator.clipboard.writeText(byId("curl").textContent);
    byId("copy").textContent = "Copied";
  } catch {
    // Over plain HTTP from another machine, a page has no clipboard.
    getSelection().selectAllChildren(byId("curl"));
    byId("copy").textContent = "Selected: copy it now";
  }
}

function translateAfterPause() {
  supersede();
  showProgress(true, "");
  timer = setTimeout(translate, TYPING_PAUSE_MS);
}

for (let size = 1; size <= MAX_BEAM_SIZE; size++) byId("beam").append(new Option(size, size));
for (const id of ["text", "glossary"]) byId(id).addEventListener("input", translateAfterPause);
for (const id of ["model", "beam"]) byId(id).addEventListener("change", translate);
byId("copy").addEventListener("click", copyCurl);
byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  translate();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    translate();
  }
});
// The browser may have restored the text, or a quick typist may be ahead of this script.
loadModels().then(translate, (error) => showError(error.message));
