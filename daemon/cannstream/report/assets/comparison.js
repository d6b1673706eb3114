const MOST_BARS = 12;
const signed = (value, format) => `${value < 0 ? "−" : "+"}${format(Math.abs(value))}`;
const verdict = (ns) => (ns > 0 ? "worse" : "better");

// Horizontal bars, each with a `label`, `ns`, a `text` at its end and a `shade`.
function drawBars(node, bars, title) {
  const [size, unit] = unitOf(largest(bars.map(({ ns }) => Math.abs(ns))));
  const places = bars.map((_, place) => place);
  const values = bars.map(({ ns }) => ns / size);
  return chart(node, () => ({
    traces: [{
      type: "bar",
      orientation: "h",
      x: values,
      y: places,
      text: bars.map(({ text }) => literal(text)),
      textposition: "auto",
      textangle: 0,
      outsidetextfont: { color: color("text") },
      marker: { color: bars.map(({ shade }) => color(shade)), line: { width: 0 } },
      hoverinfo: "text",
      hovertext: bars.map(({ label, text }) => hoverText(label, text)),
    }],
    layout: {
      height: 66 + 32 * bars.length,
      minreducedheight: 20,
      bargap: 0.3,
      xaxis: axis(`${title} (${unit})`, { fixedrange: true, zerolinecolor: color("muted") }),
      yaxis: axis("", {
        tickvals: places,
        ticktext: bars.map(({ label }) => literal(shortened(label, Math.floor(widthOf(node) / 22)))),
        tickfont: { color: color("text"), size: 13 },
        ticklabelstandoff: 8,
        autorange: "reversed",
        fixedrange: true,
        showgrid: false,
        zeroline: false,
      }),
    },
  }));
}

function drawSteps() {
  const { before, after } = data.step_ns;
  if (!before || !after) {
    const which = before ? "the run after" : after ? "the run before" : "either run";
    return sayMissing("#steps", `No steps were found in ${which}, so step times cannot be compared.`);
  }
  const bars = [
    { label: "Before", ns: before, text: duration(before), shade: "idle" },
    { label: "After", ns: after, text: `${duration(after)} (${signed(after / before - 1, percent)})`, shade: "compute" },
  ];
  return drawBars(find("#steps .chart"), bars, "A typical step");
}

function drawChanges() {
  const rows = data.changes.map((change) => ({ ...change, ns: change.after_ns - change.before_ns }));
  if (!rows.length) return sayMissing("#changes", "In what could be compared, no change stands out from the noise.");
  find("#changes .aside").prepend(`Times are for one ${data.per} of one rank. `);
  const colored = (row, text) => element("span", { className: verdict(row.ns) }, text);
  const described = (row) => element("div", {}, row.label, element("div", { className: "detail" }, row.detail ?? ""));
  const relative = (row) => (row.before_ns ? row.ns / row.before_ns : Number.MAX_VALUE);
  const columns = [
    { title: "What", key: (row) => row.label, show: described, style: "name" },
    { title: "Kind", key: (row) => row.kind },
    numberColumn("Before", (row) => row.before_ns, duration),
    numberColumn("After", (row) => row.after_ns, duration),
    { title: "Change", key: (row) => Math.abs(row.ns), show: (row) => colored(row, signed(row.ns, duration)), style: "number" },
    { title: "Percent", key: relative, show: (row) => colored(row, row.before_ns ? signed(relative(row), percent) : "new"), style: "number" },
  ];
  table(find("#changes .table"), columns, rows, { sorted: "Change" });
  const bars = rows.slice(0, MOST_BARS).map(({ label, ns }) => ({ label, ns, text: signed(ns, duration), shade: verdict(ns) }));
  return drawBars(find("#changes .chart"), bars, `Change in a ${data.per}`);
}

drawAll(drawSteps, drawChanges);
