// Drawing a prediction. Text reaches the page only as text nodes, never as markup.

const DOUBTFUL = 0.5;
const MOST_MAPPED_WORDS = 120;

export const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const percent = (share) => `${Math.floor(share * 100)}%`;

/** The model counts code points, where a JavaScript string counts UTF-16 units. */
function slicer(text) {
  const points = Array.from(text);
  return (start, end) => points.slice(start, end).join("");
}

function wordsOf({ alignments, confidences }) {
  return alignments
    .map(([start, end, from, to], index) => ({ start, end, from, to, confidence: confidences[index] }))
    .filter((word) => word.confidence >= 0);
}

function showTranslation(target, words) {
  const parts = document.createDocumentFragment();
  let done = 0;
  for (const { start, end, confidence } of words) {
    const tag = confidence < DOUBTFUL ? "mark" : "span";
    parts.append(target(done, start), element(tag, { title: percent(confidence) }, target(start, end)));
    done = end;
  }
  parts.append(target(done));
  byId("translation").replaceChildren(parts);
  byId("legend").hidden = !words.some((word) => word.confidence < DOUBTFUL);
}

function showAlternatives({ translations, scores, count }) {
  const rows = translations.slice(0, count).map((text, rank) =>
    element("li", {}, element("span", { dir: "auto", lang: "" }, text),
      element("data", { value: scores[rank] }, scores[rank].toFixed(2))));
  byId("alternatives").replaceChildren(...rows);
}

/** The source words that were attended to, and those in the gaps between them, in order. */
function sourceColumns(source, words, toTheEnd) {
  const attended = new Map(words.filter(({ from, to }) => to > from).map(({ from, to }) => [from, to]));
  const between = (start, end) =>
    (source(start, end).match(/[\p{L}\p{N}\p{M}]+|\S/gu) ?? []).slice(0, MOST_MAPPED_WORDS).map((text) => ({ text }));
  const columns = [];
  let done = 0;
  for (const [from, to] of [...attended].sort(([a], [b]) => a - b)) {
    columns.push(...between(done, from), { from, text: source(from, to) });
    done = to;
  }
  return toTheEnd ? [...columns, ...between(done)] : columns;
}

function showMap(source, target, allWords) {
  const words = allWords.slice(0, MOST_MAPPED_WORDS);
  const whole = words.length === allWords.length;
  const columns = sourceColumns(source, words, whole);
  const heading = (scope, text) => element("th", { scope, title: text }, element("bdi", {}, text));
  const rows = words.map(({ start, end, from, confidence }) => {
    const cells = columns.map((column) => {
      if (column.from !== from) return element("td", {});
      const cell = element("td", { className: confidence < DOUBTFUL ? "aligned doubtful" : "aligned" },
        String(Math.floor(confidence * 100)));
      cell.title = `${target(start, end)} ← ${column.text}: ${percent(confidence)}`;
      cell.style.setProperty("--confidence", confidence);
      return cell;
    });
    return element("tr", {}, heading("row", target(start, end)), ...cells);
  });
  const top = element("tr", {}, element("td", {}), ...columns.map(({ text }) => heading("col", text)));
  byId("map").replaceChildren(element("thead", {}, top), element("tbody", {}, ...rows));
  byId("map-note").textContent = whole ? "" : `These are the first ${words.length} of ${allWords.length} words.`;
}

export function showPrediction(text, prediction) {
  const words = wordsOf(prediction);
  const target = slicer(prediction.translations[0]);
  showTranslation(target, words);
  showAlternatives(prediction);
  showMap(slicer(text), target, words);
  byId("truncated").hidden = !prediction.truncated;
  byId("ranking").hidden = false;
  byId("alignment").hidden = !words.length;
  const frame = byId("map").parentElement; // phones show no scroll bar
  byId("map-scrolls").hidden = frame.scrollWidth <= frame.clientWidth;
}

export function clearPrediction() {
  byId("translation").replaceChildren();
  for (const id of ["legend", "truncated", "ranking", "alignment"]) byId(id).hidden = true;
}

export function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}

export function showProgress(busy, status) {
  for (const part of document.querySelectorAll(".answer")) part.setAttribute("aria-busy", busy);
  byId("status").textContent = status;
}

export function showCurl(line) {
  byId("curl").textContent = line;
  byId("copy").textContent = "Copy";
  byId("request").hidden = !line;
}
