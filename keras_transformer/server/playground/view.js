// Drawing the translation as it arrives, and the details of one of its sentences.

import { byId, element } from "./dom.js";
import { directionName } from "./languages.js";

const MOST_NOTES = 5;

const shown = { sources: [], results: [], spans: [], chosen: 0, fresh: false };

const percent = (share) => (share < 0.01 ? "<1%" : `${Math.floor(share * 100)}%`);

function certainty({ term, copied, probability }) {
  if (term) return "glossary";
  return copied ? "copied" : `${percent(probability)} sure`;
}

/** The old translation stays until the new one begins to arrive. */
export function beginTranslation({ sentences, source, target }) {
  Object.assign(shown, { sources: sentences, results: [], spans: [], fresh: true });
  // The form already names a model's only direction.
  byId("direction").textContent = byId("languages").hidden ? "" : directionName(source, target);
  byId("translation").lang = byId("map").lang = target ?? "";
}

export function addSentences(results) {
  if (shown.fresh) clearTranslation();
  for (const result of results) {
    const index = shown.results.push(result) - 1;
    const words = result.words.flatMap((word) =>
      [word.before, word.doubtful ? element("mark", { title: certainty(word) }, word.text) : word.text]);
    const span = element("span", { className: "sentence" }, ...words, result.after);
    span.normalize();
    span.classList.toggle("warned", result.warnings.length > 0);
    span.addEventListener("click", () => shown.spans[index] === span && chooseSentence(index));
    shown.spans.push(span);
    const warnings = result.warnings.map(({ code, message }) =>
      element("small", { className: `warning ${code}`, lang: "en", dir: "ltr", role: "note" }, message));
    byId("translation").append(span, ...warnings, gapAfter(index));
    if (result.words.some((word) => word.doubtful)) byId("legend").hidden = false;
  }
  byId("direction").hidden = false;
  byId("result").classList.remove("stale");
  chooseSentence(shown.fresh ? 0 : shown.chosen);
  shown.fresh = false;
}

function gapAfter(index) {
  const { gap } = shown.results[index];
  return index === shown.sources.length - 1 && gap === " " ? "" : gap;
}

/** Without the warnings. */
export const translationText = () => shown.results.map(({ text }, index) => text + gapAfter(index)).join("");

export function clearTranslation() {
  byId("translation").replaceChildren();
  for (const id of ["direction", "legend", "stepper", "memory", "ranking", "alignment"]) byId(id).hidden = true;
}

function chooseSentence(index) {
  const result = shown.results[index];
  if (!result) return;
  const several = shown.sources.length > 1;
  shown.chosen = index;
  byId("translation").querySelector(".chosen")?.classList.remove("chosen");
  shown.spans[index].classList.toggle("chosen", several);
  byId("position").textContent = `Sentence ${index + 1} of ${shown.sources.length}`;
  byId("chosen-source").textContent = shown.sources[index].trim();
  byId("stepper").hidden = !several;
  showMatch(result);
  showWords(result);
  showAlternatives(result);
}

export function stepSentence(by) {
  chooseSentence(shown.chosen + by);
  // Not `scrollIntoView`, which would also move the page from under the button.
  byId("translation").scrollTop = shown.spans[shown.chosen]?.offsetTop;
}

function showMatch({ match }) {
  byId("memory").hidden = !match;
  byId("memory").classList.remove("stale");
  if (!match) return;
  const exact = match.similarity === 1;
  byId("similarity").textContent = exact ? "Exact match" : `${percent(match.similarity)} match`;
  byId("entries").replaceChildren(...match.entries.flat().map((text) => element("p", { dir: "auto" }, text)));
  byId("memory-hint").textContent = exact
    ? "This translation is approved text, and not the model's."
    : "The model drew on approved translations, of which this is the nearest. Check the words that differ.";
}

function showWords({ words, match }) {
  const items = words.map((word) =>
    element("li", {},
      element(word.doubtful ? "mark" : "b", { className: "word", dir: "auto" }, word.text),
      element("bdi", { className: "origin" }, word.source),
      element("small", { dir: "ltr" }, match?.similarity === 1 ? "approved" : certainty(word))));
  byId("map").replaceChildren(...items);
  byId("map").dir = getComputedStyle(byId("translation")).direction;
  byId("alignment").hidden = !words.length;
  byId("alignment").classList.remove("stale");
}

function showAlternatives({ text, alternatives }) {
  const rows = alternatives.map((one) =>
    element("li", {}, element("span", { dir: "auto", lang: byId("translation").lang, translate: false }, one.text),
      element("data", { value: one.score }, one.score.toFixed(2))));
  byId("alternatives").replaceChildren(...rows);
  byId("ranking").hidden = !text;
  byId("ranking").classList.remove("stale");
}

export function showGlossaryNotes({ notes = [], unmatched = [] }) {
  const lines = notes.slice(0, MOST_NOTES);
  if (notes.length > MOST_NOTES) lines.push(`And ${notes.length - MOST_NOTES} more lines.`);
  if (unmatched.length) {
    lines.push(`Not found in the text: ${unmatched.join("; ")}. A term matches whole words, and its capitals must match.`);
  }
  byId("glossary-notes").replaceChildren(...lines.map((line) => element("li", {}, line)));
}

export function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}

/** What is shown no longer answers the form, so it is dimmed and cannot be copied. */
export function showStale() {
  for (const part of document.querySelectorAll(".answer")) part.classList.add("stale");
  byId("request").classList.add("stale");
  for (const id of ["copy", "copy-translation"]) Object.assign(byId(id), { disabled: true, textContent: "Copy" });
  showStatus(true, "");
}

export function showProgress() {
  const [value, max] = [shown.results.length, shown.sources.length];
  showStatus(true, max > 1 ? `${value} of ${max} sentences` : "Translating…");
  Object.assign(byId("progress"), { max, value, hidden: max === 1 });
}

export function showStatus(busy, status) {
  byId("result").ariaBusy = busy;
  byId("status").textContent = status;
  byId("progress").hidden = true;
}

export function showCurl(line) {
  byId("curl").textContent = line;
  byId("request").hidden = byId("copy").disabled = !line;
  byId("request").classList.remove("stale");
}
