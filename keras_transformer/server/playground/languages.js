// The menus of models and languages.

import { byId } from "./dom.js";

// The directions come from `/playground/models` in groups, since 200 languages make 40,000 of them.
let offer = null;

const nameOf = (code) => offer.language_names[code] ?? code;
const directions = () => offer.directions[byId("model").value];

export const directionName = (source, target) => (target ? `${nameOf(source)} → ${nameOf(target)}` : "");

function targetsFrom(source) {
  const groups = directions().groups.filter(({ sources }) => sources.includes(source));
  return groups.flatMap(({ targets }) => targets).filter((target) => target !== source);
}

/** Fills a menu, in the order of the names, and selects the first of `wishes` that it has. */
function fillMenu(id, codes, wishes) {
  const options = [...new Set(codes)].map((code) => new Option(nameOf(code), code));
  options.sort((one, other) => one.text.localeCompare(other.text));
  byId(id).replaceChildren(...options);
  byId(id).value = [...wishes, ...codes].find((code) => codes.includes(code)) ?? "";
}

export function showModels(given, wish) {
  offer = given;
  const { models } = offer;
  byId("model").replaceChildren(...models.map((name) => new Option(name, name, false, name === wish)));
  byId("chooser").hidden = models.length === 1;
  byId("only-model").textContent = models.length === 1 ? `Model: ${models[0]}` : "";
}

/** Offers the model's languages, and chooses these two as far as it has them. */
export function showLanguages(source, target) {
  const { groups, default: usual, reads_tags: hasChoice } = directions();
  fillMenu("source", groups.flatMap(({ sources }) => sources), [source, usual?.[0]]);
  fillMenu("target", targetsFrom(byId("source").value), [target, usual?.[1]]);
  byId("swap").disabled = !targetsFrom(byId("target").value).includes(byId("source").value);
  byId("languages").hidden = !hasChoice;
  byId("only-direction").textContent = hasChoice ? "" : usual ? directionName(...usual) : "Languages not recorded";
}

export function chosenLanguages() {
  const target = byId("target").value;
  return target ? { source: byId("source").value, target } : {};
}
