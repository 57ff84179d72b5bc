// Draws figures that Python built. A figure's layout.meta says what the page may do to it:
//   rows:  the [layer, name] of each row of its y axis, which can be filtered, marked and clicked
//   steps: its x axis is the step, which can be marked and clicked
//   span:  how much its colour scale covers

const CONFIG = { displaylogo: false, modeBarButtons: [["resetScale2d", "toImage"]] };

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

let plotlyLoaded;

// `url` may be a promise. The page fetches its first figures meanwhile.
function loadPlotly(url) {
  const add = (src) => new Promise((onload, onerror) => document.head.append(make("script", { src, onload, onerror })));
  plotlyLoaded = Promise.resolve(url).then(add).catch(() => Promise.reject(new Error("Plotly's script did not load.")));
}

function matcher(filter) {
  const literal = (name) => name.toLowerCase().includes(filter.toLowerCase());
  try {
    const pattern = new RegExp(filter, "i");
    return (name) => literal(name) || pattern.test(name);
  } catch {
    return literal; // Half-typed, or a name such as "lstm[0".
  }
}

function keepRows({ data, layout }, filter) {
  const matches = matcher(filter);
  const kept = layout.meta.rows.map(([, name]) => matches(name));
  const categoryarray = layout.yaxis.categoryarray.filter((_, row) => kept[row]);
  const labels = new Set(categoryarray);
  const keep = (trace) => {
    if (trace.meta !== "rows") return trace;
    const columns = trace.type === "heatmap" ? ["y", "z"] : ["x", "y", "text"].filter((key) => trace[key]);
    const cut = (key) => [key, trace[key].filter((_, at) => labels.has(trace.y[at]))];
    return { ...trace, ...Object.fromEntries(columns.map(cut)) };
  };
  const meta = { ...layout.meta, rows: layout.meta.rows.filter((_, row) => kept[row]) };
  const yaxis = { ...layout.yaxis, categoryarray, range: [categoryarray.length - 0.5, -0.5] };
  return { data: data.map(keep), layout: { ...layout, meta, yaxis } };
}

// Gives both runs the wider of their two colour scales, so that one colour means one value.
function shareColours(figures) {
  const [widest] = figures.filter(Boolean).sort((a, b) => b.layout.meta.span - a.layout.meta.span);
  const bar = widest?.data.find((trace) => trace.name === "scale");
  return figures.map((figure) => !figure || figure === widest ? figure : {
    data: figure.data.map((trace) => (trace.name === "scale" ? bar : trace)),
    layout: { ...figure.layout, coloraxis: widest.layout.coloraxis },
  });
}

function shareAxes(boxes, axes) {
  const plots = boxes.map((box) => box.querySelector(".js-plotly-plot")).filter(Boolean);
  if (plots.length < 2) return;
  const changes = {};
  for (const axis of axes.filter((axis) => plots.every((plot) => plot.layout[axis]?.range))) {
    const ends = plots.flatMap((plot) => plot.layout[axis].range);
    const [low, high] = (changes[`${axis}.range`] = [Math.min(...ends), Math.max(...ends)]);
    if (plots[0].layout[axis].type === "log") changes[`${axis}.dtick`] = Math.ceil((high - low) / 3);
  }
  return Promise.all(plots.map((plot) => Plotly.relayout(plot, structuredClone(changes))));
}

function clear(box, ...children) {
  box.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  box.replaceChildren(...children);
}

// Each mark is drawn twice, in the card's colour and the text's, so that it shows on any cell.
function marks({ rows, steps }, view, { color, backgroundColor }) {
  const shapes = [];
  if (steps) shapes.push({ type: "line", x0: view.step, x1: view.step, yref: "paper", y0: 0, y1: 1 });
  const own = rows?.findIndex(([, name]) => name === view.name);
  const row = own >= 0 ? own : rows?.findIndex(([layer]) => layer === view.layer);
  const half = Math.max(0.5, rows?.length / 150); // Around a thin row, and not over it.
  if (row >= 0) shapes.push({ type: "rect", xref: "paper", x0: 0, x1: 1, y0: row - half, y1: row + half });
  return shapes.flatMap((shape) => [
    { ...shape, opacity: 0.7, line: { color: backgroundColor, width: 1 } },
    { ...shape, line: { color, width: 1, dash: "3px,3px" } },
  ]);
}

// `view` holds the filter, the chosen step, layer and name, and `pick`, which is told of clicks.
async function draw(box, whole, view) {
  const figure = whole?.layout.meta.rows && view.filter ? keepRows(whole, view.filter) : whole;
  if (!figure || figure.layout.meta.rows?.length === 0) {
    const textContent = figure ? "No layer matches the filter." : "This run did not record that.";
    return clear(box, make("p", { className: "hint", textContent }));
  }
  await plotlyLoaded;
  const fresh = !box.querySelector(".js-plotly-plot");
  if (fresh) clear(box, make("div"));
  const plot = Object.assign(box.firstChild, { pick: view.pick });
  const theme = getComputedStyle(box.closest(".card"));
  const shapes = [...(figure.layout.shapes ?? []), ...marks(figure.layout.meta, view, theme)];
  const looks = [whole, view.subject, view.filter, theme.color, plot.clientWidth];
  if (plot.looks?.every((look, at) => look === looks[at])) return Plotly.relayout(plot, { shapes }); // Much quicker.
  plot.looks = looks;

  const layout = { ...structuredClone(figure.layout), shapes, width: plot.clientWidth }; // Plotly writes into it.
  layout.margin.l = Math.min(layout.margin.l, 0.42 * layout.width); // Long names lose their start first.
  const { l, r } = layout.margin;
  if (l > 120) layout.legend.x = (8 - l) / (layout.width - l - r); // Or it wraps, and runs into the title.
  layout.font.color = theme.color;
  layout.modebar = { bgcolor: "transparent", color: "#8b909a", activecolor: theme.color };
  layout.uirevision = view.subject; // A zoom outlives new samples, but not a change of subject.
  plot.style.height = `${layout.height}px`;
  await Plotly.react(plot, figure.data, layout, CONFIG);
  if (!fresh) return;
  plot.on("plotly_click", ({ points: [point] }) => {
    const { rows, steps } = plot.layout.meta;
    const row = rows?.[plot.layout.yaxis.categoryarray.indexOf(point.y)];
    plot.pick({ ...(steps && { step: point.x }), ...(row && { layer: row[0], name: row[1], reveal: true }) });
  });
}
