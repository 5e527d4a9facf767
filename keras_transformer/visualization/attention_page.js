"use strict";
// Users' text enters the page only as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const shown = { view: null, layer: 0, head: 0, row: 0, column: 0 };

const range = (count) => [...Array(count).keys()];
const within = (index, count) => Math.max(0, Math.min(index, count - 1));
const colour = (thousandths) => data.palette[data.shades[within(thousandths, 1001)]];
const piece = (text) => element("bdi", {}, text);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** In thousandths. */
function weight({ view, layer, head, row, column }) {
  const [, heads, rows, columns] = view.shape;
  return view.numbers.getInt16(2 * (((layer * heads + head) * rows + row) * columns + column), true);
}

function onArrows(target, move) {
  target.addEventListener("keydown", (event) => {
    if (!(event.key in MOVES) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    move(...MOVES[event.key]);
  });
}

// All heads

function thumbnail(view, layer, head) {
  const [, , height, width] = view.shape;
  const image = new ImageData(width, height);
  for (let row = 0; row < height; row++) {
    for (let column = 0; column < width; column++) {
      image.data.set([...colour(weight({ view, layer, head, row, column })), 255], 4 * (row * width + column));
    }
  }
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);

  const name = `${view.title}, layer ${layer + 1}, head ${head + 1}`;
  const button = element("button", { title: name, ariaPressed: "false", tabIndex: layer + head ? -1 : 0 }, canvas);
  button.addEventListener("click", () => {
    showHead(view, layer, head);
    // On a narrow screen the large view is out of sight.
    if (byId("detail").getBoundingClientRect().top < 0) byId("detail").scrollIntoView();
  });
  onArrows(button, (down, right) => {
    showHead(view, layer + down, head + right);
    view.buttons[shown.layer][shown.head].focus();
  });
  return button;
}

function addOverview(view) {
  const [layers, heads] = view.shape;
  view.buttons = range(layers).map((layer) => range(heads).map((head) => thumbnail(view, layer, head)));
  const numbers = range(heads).map((head) => element("th", { scope: "col" }, head + 1));
  const rows = view.buttons.map((buttons, layer) =>
    element("tr", {}, element("th", { scope: "row" }, `Layer ${layer + 1}`), ...buttons.map((one) => element("td", {}, one))),
  );
  const table = element("table", {}, element("tr", {}, element("th", {}, "Head"), ...numbers), ...rows);
  table.style.maxWidth = `${4 + 8 * heads}rem`;
  byId("overview").append(element("h2", {}, view.title), table);
}

// One head

function layOut(view) {
  const [layers, heads, rows] = view.shape;
  const corner = element("div", {}, ...Object.keys(view.rows).map((role) => element("span", {}, role)));
  const columns = view.columns.map((text) => element("th", { scope: "col" }, piece(text)));
  const body = range(rows).map((row) => {
    const label = element("div", {}, ...Object.values(view.rows).map((pieces) => piece(pieces[row])));
    return element("tr", {}, element("th", { scope: "row" }, label), ...columns.map(() => element("td", {})));
  });
  byId("matrix").replaceChildren(
    element("thead", {}, element("tr", {}, element("th", {}, corner), ...columns)),
    element("tbody", {}, ...body),
  );
  byId("caption").textContent = view.caption;
  byId("view").selectedIndex = data.views.indexOf(view);
  byId("layer").replaceChildren(...range(layers).map((layer) => new Option(layer + 1)));
  byId("head").replaceChildren(...range(heads).map((head) => new Option(head + 1)));
}

function showHead(view, layer, head) {
  if (view !== shown.view) layOut(view);
  Object.assign(shown, { view, layer: within(layer, view.shape[0]), head: within(head, view.shape[1]) });
  byId("layer").selectedIndex = shown.layer;
  byId("head").selectedIndex = shown.head;

  const chosen = view.buttons[shown.layer][shown.head];
  for (const button of byId("overview").querySelectorAll("button")) button.ariaPressed = button === chosen;
  for (const button of view.buttons.flat()) button.tabIndex = button === chosen ? 0 : -1;
  [...byId("matrix").tBodies[0].rows].forEach((line, row) =>
    line.querySelectorAll("td").forEach((cell, column) => {
      cell.style.background = `rgb(${colour(weight({ ...shown, row, column }))})`;
    }),
  );
  showCell(shown.row, shown.column);
}

/** Returns the cell, and the headings of its row and its column. */
function showCell(row, column) {
  const { view } = shown;
  Object.assign(shown, { row: within(row, view.shape[2]), column: within(column, view.shape[3]) });
  const { rows } = byId("matrix");
  const { cells } = rows[shown.row + 1];
  const marked = [cells[shown.column + 1], cells[0], rows[0].cells[shown.column + 1]];
  for (const cell of byId("matrix").querySelectorAll(".chosen")) cell.className = "";
  for (const cell of marked) cell.className = "chosen";

  const roles = Object.entries(view.rows).flatMap(([role, pieces]) => [" and", ` ${role} `, piece(pieces[shown.row])]);
  const amount = element("strong", {}, (weight(shown) / 1000).toFixed(3));
  byId("readout").replaceChildren("The row that", ...roles.slice(1), " gives ", amount, " to ", piece(view.columns[shown.column]));
  return marked;
}

function listen() {
  byId("choice").addEventListener("change", () =>
    showHead(data.views[byId("view").selectedIndex], byId("layer").selectedIndex, byId("head").selectedIndex),
  );
  for (const kind of ["pointermove", "pointerdown"]) {
    byId("matrix").addEventListener(kind, ({ target }) => {
      if (target.matches("td:not(.chosen)")) showCell(target.parentNode.rowIndex - 1, target.cellIndex - 1);
    });
  }
  onArrows(byId("scroller"), (down, right) => {
    const [cell, left, top] = showCell(shown.row + down, shown.column + right);
    byId("scroller").style.scrollPadding = `${top.offsetHeight}px 0 0 ${left.offsetWidth}px`; // the headings stay
    cell.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}

function drawScale() {
  byId("scale").style.background = `linear-gradient(to right, ${data.palette.map((rgb) => `rgb(${rgb})`)})`;
  for (const tick of data.ticks) {
    const label = element("span", {}, tick);
    label.style.left = `${data.shades[1000 * tick] / 2.55}%`;
    byId("scale").append(label);
  }
}

document.title = `Attention: ${data.text}`;
byId("text").textContent = data.text;
byId("translation").textContent = data.translation;
for (const [label, meaning] of data.legend) {
  byId("legend").append(element("dt", { translate: false }, piece(label)), element("dd", {}, meaning));
}
for (const view of data.views) {
  view.numbers = new DataView(Uint8Array.from(atob(view.weights), (byte) => byte.charCodeAt(0)).buffer);
  byId("view").append(new Option(view.title));
  addOverview(view);
}
drawScale();
listen();
// First the encoder-decoder attention of the layer before the last, which aligns best.
showHead(data.views.at(-1), data.views.at(-1).shape[0] - 2, 0);
