const PARTS = [
  ["compute_ns", "Compute", "compute"],
  ["exposed_communication_ns", "Exposed communication", "communication"],
  ["idle_ns", "Idle", "idle"],
];
const JOB_SHADES = ["compute", "communication", "better", "worse", "muted"];
const CHART_HEIGHT = 250;
// With more ranks than this, the bars stand upright and only some have a label.
const MOST_ROWS = 16;
const ZOOM_HINT = "Drag to zoom in, and double-click to zoom out.";

// Labels for places `first` to `last` of an axis of ranks: at most `most`, a power of two apart.
function rankTicks(labels, first, last, most) {
  const stride = 2 ** Math.max(0, Math.ceil(Math.log2((last - first + 1) / most)));
  const tickvals = [];
  for (let place = Math.ceil(first / stride) * stride; place <= last; place += stride) tickvals.push(place);
  return { tickvals, ticktext: tickvals.map((place) => literal(shortened(labels[place], 18))), showgrid: false, zeroline: false };
}

// The first and last place that lie within an axis's range.
function placesShown({ range }, count) {
  const within = (place) => Math.max(0, Math.min(count - 1, Math.round(place)));
  return [within(Math.min(...range) + 0.01), within(Math.max(...range) - 0.01)];
}

function drawSteps() {
  const points = data.steps;
  if (!points.length) return sayMissing("#steps", "No steps were found, so there is no step time to show.");
  const [size, unit] = unitOf(largest(points.map((point) => point.median_ns)));
  const jobs = [...new Set(points.map((point) => point.job))];
  const traces = (job, place) => {
    const own = points.filter((point) => point.job === job);
    const name = jobs.length === 1 ? "Median" : (job ?? "No job label");
    const shade = color(JOB_SHADES[place % JOB_SHADES.length]);
    const line = (field) => ({ x: own.map((point) => point.seconds), y: own.map((point) => point[field] / size) });
    const edge = { mode: "lines", line: { width: 0 }, hoverinfo: "skip", legendgroup: `job${place}`, showlegend: false };
    return [
      { ...line("shortest_ns"), ...edge },
      { ...line("longest_ns"), ...edge, name: "Shortest to longest", showlegend: jobs.length === 1, fill: "tonexty", fillcolor: `${shade}30` },
      {
        ...line("median_ns"),
        name: literal(shortened(name, 24)),
        legendgroup: `job${place}`,
        legendrank: 1,
        mode: own.length > 60 ? "lines" : "lines+markers",
        line: { color: shade, width: 2 },
        hoverinfo: "text",
        hovertext: own.map((point) =>
          hoverText(
            `Step ${whole(point.step)}, ${point.seconds.toFixed(1)} s in`,
            `${name}: ${duration(point.median_ns)}`,
            `From ${duration(point.shortest_ns)} to ${duration(point.longest_ns)}`,
          ),
        ),
      },
    ];
  };
  return chart(find("#steps .chart"), () => ({
    traces: jobs.flatMap(traces),
    layout: {
      height: CHART_HEIGHT,
      hovermode: "x",
      xaxis: axis(`Seconds after ${data.steps_begin}`, { showgrid: false, zeroline: false, rangemode: "nonnegative" }),
      yaxis: axis("", { rangemode: "tozero", ticksuffix: ` ${unit}` }),
    },
  }));
}

async function drawRanks() {
  const total = (time) => PARTS.reduce((sum, [field]) => sum + (time?.[field] ?? 0), 0);
  const having = (field) => data.ranks.filter((rank) => total(rank[field]) > 0);
  if (!having("time").length) {
    return sayMissing("#ranks", "No device times were recorded, so time cannot be split into compute, communication and idle.");
  }
  const [node, aside, span, order] = [".chart", ".aside", "[name=span]", "[name=order]"].map((part) => find(`#ranks ${part}`));
  if (!having("step").length) span.options[0].remove();
  order.hidden = data.ranks.length === 1;

  let ranks;
  const choose = () => {
    ranks = having(span.value);
    if (order.value) ranks.sort((a, b) => b[span.value][order.value] - a[span.value][order.value]);
    const absent = data.ranks.length - ranks.length;
    const lack = span.value === "step" ? "steps or of device times" : "device times";
    aside.textContent = [
      absent ? `Left out for lack of ${lack}: ${whole(absent)} of ${whole(data.ranks.length)} captures.` : "",
      ranks.length > MOST_ROWS ? ZOOM_HINT : "",
    ].join(" ").trim();
  };
  choose();

  const draw = await chart(node, () => {
    const times = ranks.map((rank) => rank[span.value]);
    const [size, unit] = unitOf(largest(times.map(total)));
    const hovertext = ranks.map((rank, place) => {
      const time = times[place];
      const parts = PARTS.map(([field, name]) => `${name} ${duration(time[field])} (${percent(time[field] / total(time))})`);
      return hoverText(rank.title, ...parts);
    });
    const inRows = ranks.length <= MOST_ROWS;
    const [across, along] = inRows ? ["y", "x"] : ["x", "y"];
    // Bars of a pixel or less would blur into stripes.
    const asAreas = ranks.length > widthOf(node) / 4;
    const ticks = rankTicks(ranks.map((rank) => rank.label), 0, ranks.length - 1, inRows ? MOST_ROWS : widthOf(node) / 50);
    return {
      traces: PARTS.map(([field, name, shade]) => ({
        ...(asAreas && !inRows
          ? { stackgroup: "time", mode: "lines", line: { shape: "hvh", width: 0 }, fillcolor: color(shade) }
          : { type: "bar", orientation: inRows ? "h" : "v", marker: { color: color(shade), line: { width: 0 } } }),
        name,
        [across]: ranks.map((_, place) => place),
        [along]: times.map((time) => time[field] / size),
        hoverinfo: field === "compute_ns" ? "text" : "skip",
        hovertext,
      })),
      layout: {
        height: Math.max(CHART_HEIGHT, inRows ? 80 + 18 * ranks.length : 0),
        barmode: "stack",
        bargap: ranks.length < 3 ? 0.6 : 0.22,
        hovermode: across,
        [`${across}axis`]: axis(ranks.some((rank) => rank.ranked) ? "Rank" : "Capture", { ...ticks, ticklabelstandoff: 4, autorange: inRows ? "reversed" : true, fixedrange: inRows }),
        [`${along}axis`]: axis("", { ticksuffix: ` ${unit}`, fixedrange: true, rangemode: "tozero" }),
      },
    };
  });
  span.onchange = order.onchange = () => (choose(), draw());
  // Zooming draws only the ranks in view, so that they get labels and bars of their own.
  node.on("plotly_doubleclick", span.onchange);
  node.on("plotly_relayout", (change) => {
    if (!("xaxis.range[0]" in change)) return;
    const [first, last] = placesShown(node.layout.xaxis, ranks.length);
    ranks = ranks.slice(first, last + 1);
    draw();
  });
}

const TOTALS = [
  numberColumn("Total", (row) => row.total_ns, duration),
  numberColumn("Count", (row) => row.count, whole),
  numberColumn("Mean", (row) => row.total_ns / (row.count || 1), duration),
];

function shareCell(share) {
  const bar = element("span");
  bar.style.width = percent(share);
  return element("span", {}, percent(share), element("span", { className: "share" }, bar));
}

function shapesCell({ shapes }) {
  const name = ({ shape }) => shape ?? "Other shapes";
  if (shapes.length < 2) return shapes.length ? name(shapes[0]) : "–";
  const items = shapes.map((one) => element("li", {}, `${name(one)}: ${duration(one.total_ns)}, ${whole(one.count)}×`));
  const summary = element("summary", {}, `${name(shapes[0])} and ${shapes.length - 1} more`);
  return element("details", {}, summary, element("ul", {}, ...items));
}

function drawOperators() {
  const rows = data.operators;
  if (!rows.length) return sayMissing("#operators", "No kernel was recorded on a device, so there are no operator times.");
  const columns = [
    { title: "Operator", key: (row) => row.op_type, style: "name" },
    numberColumn("Share", (row) => row.share, shareCell),
    ...TOTALS,
  ];
  const aside = find("#operators .aside");
  if (rows.some((row) => row.bound)) columns.push({ title: "Bound by", key: (row) => row.bound ?? "–" });
  else aside.append(" No AI Core counters tell what bounds each operator.");
  if (rows.some((row) => row.shapes.length)) {
    columns.push({ title: "Input shapes", key: (row) => row.shapes[0]?.shape ?? "", show: shapesCell, style: "shapes" });
  } else aside.append(" No shapes were recorded: they need profiling level 1.");

  const show = table(find("#operators .table"), columns, rows, { sorted: "Total" });
  find("#operators input").oninput = ({ target }) => {
    const words = target.value.toLowerCase().split(/\s+/);
    const text = (row) => [row.op_type, row.bound, ...row.shapes.map(({ shape }) => shape)].join(" ").toLowerCase();
    show(rows.filter((row) => words.every((word) => text(row).includes(word))));
  };
}

function drawCollectives() {
  if (!data.collectives.length) return sayMissing("#collectives", "No collective was recorded on a device.");
  const columns = [{ title: "Collective", key: (row) => row.op_type, style: "name" }, ...TOTALS];
  table(find("#collectives .table"), columns, data.collectives, { sorted: "Total" });
}

// A report has these only for captures with no device times.
function drawHost() {
  const name = (title, field) => ({ title, key: (row) => row[field], style: "name" });
  const tables = [
    ["launches", [name("Operator", "op_type"), numberColumn("Count", (row) => row.count, whole)], "Count"],
    ["host_calls", [name("Call", "name"), ...TOTALS], "Total"],
  ];
  for (const [section, columns, sorted] of tables) {
    if (data[section].length) table(find(`#${section} .table`), columns, data[section], { sorted });
    else find(`#${section}`).remove();
  }
}

const speedText = (speed) => `${figure(speed)} GB/s`;

// The inverse of `_packed` in page_links.py.
async function unpacked(text, Values) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Values(await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer());
}

// The slowest link in each block of `size` by `size` ranks, as its index. An average would hide the one that matters.
function slowestInBlocks(links, wantedKind, [left, right], [top, bottom], size) {
  const blocks = Array.from({ length: Math.ceil((bottom - top + 1) / size) }, () => Array(Math.ceil((right - left + 1) / size)).fill(null));
  links.ofMedian.forEach((share, link) => {
    const [x, y] = [links.peer[link], links.rank[link]];
    if (x < left || x > right || y < top || y > bottom || (wantedKind !== null && links.kind[link] !== wantedKind)) return;
    const [row, column] = [blocks[Math.floor((y - top) / size)], Math.floor((x - left) / size)];
    if (row[column] === null || share < links.ofMedian[row[column]]) row[column] = link;
  });
  return blocks;
}

async function drawLinks() {
  const { labels, kinds, medians, slowest, cells, unplaced } = data.links;
  if (!slowest.length) {
    return sayMissing("#links", "No transfers of 1 MiB or more between ranks were recorded, so there are no link speeds. They need profiling level 1.");
  }
  const [node, aside, select] = [".chart", ".aside", "select"].map((part) => find(`#links ${part}`));
  const columns = [
    { title: "Rank", key: (row) => row.rank, show: (row) => shortened(row.rank, 30) },
    { title: "Peer", key: (row) => row.peer, show: (row) => element("span", { title: row.peer }, shortened(row.peer, 30)) },
    { title: "Link", key: (row) => kinds[row.kind] },
    numberColumn("Speed", (row) => row.speed, speedText),
    numberColumn("Of median", (row) => row.of_median, (share) => element("span", { className: share < 0.7 ? "worse" : "" }, `${Math.round(100 * share)}%`)),
  ];
  const show = table(find("#links .table"), columns, slowest, { sorted: "Of median", descending: false, limit: 12 });
  const wantedKind = () => (select.value === "" ? null : Number(select.value));
  select.append(...kinds.map((kind, place) => element("option", { value: place }, kind)));
  select.hidden = kinds.length === 1;
  select.addEventListener("change", () => show(slowest.filter((row) => row.kind === (wantedKind() ?? row.kind))));

  const links = { speed: await unpacked(cells.speed, Float32Array) };
  for (const column of ["rank", "peer", "kind"]) links[column] = await unpacked(cells[column], Uint32Array);
  if (!links.speed.length) return sayMissingMap();
  // Kinds differ in speed, so on one scale of GB/s a slow kind would look faulty, and a fast kind's fault would not.
  links.ofMedian = links.speed.map((speed, link) => speed / medians[links.kind[link]]);
  const all = [0, labels.length - 1];
  let shown = { xaxis: all, yaxis: all };

  const draw = await chart(node, () => {
    const { xaxis: xs, yaxis: ys } = shown;
    const side = Math.min(widthOf(node) - 60, labels.length <= 4 ? 340 : 480);
    // Blocks stay at least three pixels wide, so that one slow link can be seen.
    const size = 2 ** Math.max(0, Math.ceil(Math.log2((Math.max(xs[1] - xs[0], ys[1] - ys[0]) + 1) / ((side - 50) / 3))));
    const blocks = slowestInBlocks(links, wantedKind(), xs, ys, size);
    const each = (value, blank = null) => blocks.map((row) => row.map((link) => (link === null ? blank : value(link))));
    const edges = ([first], count) => Array.from({ length: count + 1 }, (_, block) => first - 0.5 + block * size);
    const frame = { showline: true, mirror: true, linecolor: color("line"), ticklabelstandoff: 4 };
    const cellsAcross = Math.max(blocks.length, blocks[0].length);
    const gap = cellsAcross <= 32 ? 2 : 0;
    const median = medians[kinds.length === 1 ? 0 : wantedKind()];
    const marks = [0, 0.25, 0.5, 0.75, 1, 1.25];
    const scale = median
      ? { title: { text: "GB/s", side: "right" }, ticktext: marks.map((share) => (share ? figure(share * median) : "0")) }
      : { title: { text: "Of the median for its kind", side: "right" }, tickformat: ".0%" };
    aside.textContent = [
      `Transfers of 1 MiB or more have a median of ${kinds.map((kind, place) => `${speedText(medians[place])} over ${kind}`).join(", ")}.`,
      size > 1 ? `Each cell shows the slowest link among ${size} ranks and ${size} peers.` : "",
      labels.length > MOST_ROWS ? ZOOM_HINT : "",
      unplaced ? `Links whose peer's rank is not known are not drawn: ${whole(unplaced)}.` : "",
    ].join(" ");
    return {
      traces: [{
        type: "heatmap",
        x: edges(xs, blocks[0].length),
        y: edges(ys, blocks.length),
        z: each((link) => links.ofMedian[link]),
        hovertext: each((link) =>
          hoverText(`Rank ${labels[links.rank[link]]}, peer ${labels[links.peer[link]]}`, `${speedText(links.speed[link])} over ${kinds[links.kind[link]]}`),
        ),
        hoverinfo: "text",
        ...(cellsAcross <= side / 50 && { text: each((link) => figure(links.speed[link]), ""), texttemplate: "%{text}" }),
        hoverongaps: false,
        xgap: gap,
        ygap: gap,
        zmin: 0,
        zmax: 1.25,
        colorscale: [[0, color("slow")], [0.2, color("slow")], [0.5, color("middling")], [0.8, color("typical")], [1, color("compute")]],
        colorbar: { ...scale, tickvals: marks, thickness: 10, outlinewidth: 0 },
      }],
      layout: {
        height: side,
        xaxis: axis("Peer", { ...frame, ...rankTicks(labels, ...xs, side / 40), range: [xs[0] - 0.5, xs[1] + 0.5] }),
        yaxis: axis("Rank", { ...frame, ...rankTicks(labels, ...ys, side / 24), range: [ys[1] + 0.5, ys[0] - 0.5] }),
      },
    };
  });
  select.addEventListener("change", draw);
  node.on("plotly_relayout", (change) => {
    const places = (name) => (change[`${name}.autorange`] ? all : placesShown(node.layout[name], labels.length));
    shown = { xaxis: places("xaxis"), yaxis: places("yaxis") };
    draw();
  });
}

function sayMissingMap() {
  const sentence = "The captures do not tell which rank of the job each peer is, so there is no map of ranks.";
  find("#links .map").replaceWith(element("p", { className: "missing" }, sentence));
  find("#links .content").classList.remove("pair");
}

drawAll(drawSteps, drawRanks, drawOperators, drawCollectives, drawHost, drawLinks);
