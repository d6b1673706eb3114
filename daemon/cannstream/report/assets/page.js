// What both pages use. Text from a capture reaches the document only through `element`, and Plotly only through `literal`.

const data = JSON.parse(document.getElementById("data").textContent);
const find = (selector) => document.querySelector(selector);
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Plotly reads tags, entities, %{templates} and $TeX$ in its labels.
const literal = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);
const hoverText = (...lines) => lines.map((line) => literal(shortened(line, 90))).join("<br>");

// Long names of captures and operators tend to differ at their ends, so the middle goes.
function shortened(text, most) {
  const [characters, head] = [[...text], Math.floor(most / 3)];
  return characters.length > most ? characters.toSpliced(head, characters.length - most + 1, "…").join("") : text;
}

const UNITS = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]];
const unitOf = (ns) => UNITS.find(([size]) => Math.abs(ns) >= size) ?? UNITS.at(-1);
const whole = new Intl.NumberFormat("en").format;
const figure = new Intl.NumberFormat("en", { minimumSignificantDigits: 3, maximumSignificantDigits: 3 }).format;
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const largest = (values) => values.reduce((most, value) => Math.max(most, value), 0);

function duration(ns) {
  const [size, unit] = unitOf(ns);
  return `${size === 1 || Math.abs(ns) >= 100 * size ? whole(Math.round(ns / size)) : figure(ns / size)} ${unit}`;
}

function sayMissing(section, sentence) {
  find(`${section} .controls`)?.remove();
  find(`${section} .content`).replaceWith(element("p", { className: "missing" }, sentence));
}

function axis(title, settings = {}) {
  const line = color("line");
  return { title: { text: title, standoff: 8 }, gridcolor: line, zerolinecolor: line, automargin: true, ...settings };
}

// A window that is hidden or being resized can be a few pixels wide.
const widthOf = (node) => Math.max(node.clientWidth, 260);

// Draws what `describe` returns, and again when the color scheme or the width changes. Returns the function that draws.
async function chart(node, describe) {
  const draw = () => {
    const { traces, layout } = describe();
    const common = {
      width: widthOf(node),
      margin: { l: 10, r: 10, t: 10, b: 10 },
      paper_bgcolor: color("card"),
      plot_bgcolor: color("card"),
      font: { family: getComputedStyle(node).fontFamily, size: 12, color: color("muted") },
      hoverlabel: { align: "left", bgcolor: color("card"), bordercolor: color("muted"), font: { color: color("text") } },
      legend: { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom" },
    };
    return Plotly.react(node, traces, { ...common, ...layout }, { displayModeBar: false, doubleClick: "autosize" });
  };
  await draw();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  new ResizeObserver(() => widthOf(node) !== node.layout.width && draw()).observe(node);
  return draw;
}

// A column has a `title`, a `key` that gives a row's value to sort by, and optionally `show` and a class, `style`.
// `sorted` is the title of the column to sort by at first. Returns a function that replaces the rows.
function table(node, columns, rows, { sorted, descending = true, limit = 15 }) {
  const collator = new Intl.Collator("en", { numeric: true });
  const body = element("tbody");
  const more = element("button", { onclick: () => ((limit *= 10), draw()) });
  const none = element("p", { className: "missing" }, "Nothing matches.");
  const heads = columns.map(({ title, style = "" }) => {
    const onclick = () => {
      descending = title === sorted ? !descending : style === "number";
      sorted = title;
      draw();
    };
    return element("th", { className: style, scope: "col" }, element("button", { onclick }, title));
  });

  function draw() {
    const column = columns.find(({ title }) => title === sorted);
    const order = column.style === "number" ? (a, b) => a - b : collator.compare;
    const ordered = [...rows].sort((a, b) => (descending ? -1 : 1) * order(column.key(a), column.key(b)));
    const cells = (row) => columns.map(({ key, show = key, style = "" }) => element("td", { className: style }, show(row)));
    body.replaceChildren(...ordered.slice(0, limit).map((row) => element("tr", {}, ...cells(row))));
    heads.forEach((head, place) => {
      head.ariaSort = columns[place] === column ? (descending ? "descending" : "ascending") : null;
    });
    more.textContent = rows.length > 10 * limit ? `Show ${whole(10 * limit)} of ${whole(rows.length)}` : `Show all ${whole(rows.length)}`;
    more.hidden = rows.length <= limit;
    none.hidden = rows.length > 0;
  }

  node.append(element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body), more, none);
  draw();
  return (others) => ((rows = others), draw());
}

const numberColumn = (title, key, format) => ({ title, key, style: "number", show: (row) => format(key(row)) });

// One section's failure leaves the others drawn.
async function drawAll(...sections) {
  const outcomes = await Promise.allSettled(sections.map(async (draw) => draw()));
  outcomes.filter(({ status }) => status === "rejected").forEach(({ reason }) => reportError(reason));
  find("main").ariaBusy = "false";
}
