// The page's state and controls. All content comes from `source(...path)`: see pieces.py for the paths.

const $ = (selector, root = document) => root.querySelector(selector);
const nearest = (steps, step) => steps.reduce((a, b) => (Math.abs(b - step) < Math.abs(a - step) ? b : a), steps[0]);
const shown = (name) => name || "(model)";
const button = (pressed, onclick, ...children) => make("button", { ariaPressed: pressed, onclick }, ...children);

// Fills a drop-down list with [value, text] pairs, and returns the wanted value if it is there, else the first.
function offer(id, choices, wanted) {
  const select = $(id);
  const key = JSON.stringify(choices);
  if (select.key !== key) select.replaceChildren(...choices.map(([value, text]) => new Option(text, value)));
  select.key = key;
  (select.closest("label") ?? select).hidden = choices.length < 2;
  return (select.value = choices.some(([value]) => value === wanted) ? wanted : choices[0]?.[0]);
}

function start(source) {
  const state = { step: Infinity, filter: "" }; // What the user asked for. A run may have only something near it.
  const cache = new Map();
  let runs, steps = [], drawing = false, stale = false;

  function get(...path) {
    const key = JSON.stringify([runs.get(path[1]), path]); // With the run's stamp, which changes as it grows.
    const piece = cache.get(key) ?? source(...path);
    cache.delete(key);
    cache.set(key, piece);
    piece.catch(() => cache.delete(key));
    if (cache.size > 24) cache.delete(cache.keys().next().value);
    return piece;
  }

  async function set(changes) {
    Object.assign(state, changes);
    stale = true;
    if (drawing || !runs) return;
    drawing = document.body.ariaBusy = true;
    while (stale) {
      stale = false;
      await render().then(() => ($("#status").textContent = ""), complain);
    }
    drawing = document.body.ariaBusy = false;
  }

  function complain(error) {
    $("#status").textContent = `Could not update the page: ${error.message}`;
  }

  async function render() {
    const names = [...runs.keys()].sort((a, b) => a.localeCompare(b, undefined, { numeric: true }));
    $("#empty").hidden = names.length > 0;
    $("header").hidden = $("main").hidden = !names.length;
    if (!names.length) return;
    const pairs = (values) => values.map((value) => [value, value]);
    state.run = offer("#run", pairs(names), state.run ?? [...runs.keys()].at(-1));
    const other = offer("#other", [["", "nothing"], ...pairs(names.filter((name) => name !== state.run))], state.other);
    const chosen = other ? [state.run, other] : [state.run];
    const outlines = await Promise.all(chosen.map((run) => get("outline", run)));
    if (!state.touched && outlines[0].findings.length) Object.assign(state, outlines[0].findings[0].view);

    const stage = offer("#stage", pairs(Object.keys(outlines[0].stages)), state.stage);
    const menu = outlines[0].stages[stage]?.menu ?? {};
    const signal = offer("#signal", Object.entries(menu).map(([id, { title }]) => [id, title]), state.signal);
    const statistic = offer("#statistic", menu[signal]?.statistics ?? [], state.statistic);
    steps = [...new Set(outlines.flatMap(({ stages }) => stages[stage]?.steps ?? []))].sort((a, b) => a - b);
    const stepIn = (some) => (state.step === Infinity ? some.at(-1) : nearest(some, state.step));
    Object.assign($("#step"), { max: steps.length - 1 }).value = steps.indexOf(stepIn(steps));
    $("#at").value = stepIn(steps) ?? "";
    $("#latest").ariaPressed = state.step === Infinity;

    const main = $("main");
    while (main.children.length > chosen.length) clear(main.lastElementChild), main.lastElementChild.remove();
    while (main.children.length < chosen.length) main.append($("#column").content.cloneNode(true));
    const maps = Promise.all(chosen.map((run) => signal && get("map", run, stage, signal, statistic))).then(shareColours);
    await Promise.all(chosen.map(async (run, at) => {
      const column = main.children[at];
      const part = outlines[at].stages[stage];
      showFindings(column, run, outlines[at]);
      $(".whole", column).hidden = $(".layer", column).hidden = !part;
      if (!part) return;
      column.style.setProperty("--labels", `${part.room}px`);
      const view = { ...state, run, stage, signal, step: stepIn(part.steps), pick: ask };
      view.layer ??= outlines[0].stages[stage].start;
      view.subject = JSON.stringify([chosen, stage, signal, state.filter]);
      await Promise.all([
        maps.then((figures) => draw($(".map", column), figures[at], view)),
        get("profile", run, stage, view.step).then((figure) => draw($(".profile", column), figure, view)),
        showLayer($(".layer", column), part, view),
      ]);
    }));
    await shareAxes([...main.querySelectorAll(".profile")], ["xaxis", "xaxis2", "xaxis3"]);
    await shareAxes([...main.querySelectorAll(".map")], ["xaxis"]);
    const unseen = $(".layer").getBoundingClientRect().top > innerHeight - 120;
    if (state.reveal && unseen) $(".layer").scrollIntoView({ behavior: "smooth", block: "nearest" });
    state.reveal = false;
  }

  function showFindings(column, run, { findings, verdict, summary, notes, stages }) {
    $("h1", column).replaceChildren(run, make("small", {}, summary));
    $(".notes", column).textContent = notes.join("\n");
    const rows = findings.map(({ kind, name, step, message, fix, view }) => button(
      Object.entries(view).every(([key, value]) => state[key] === value),
      () => ask({ ...view, filter: ($("#filter").value = ""), reveal: true }),
      make("b", {}, kind), make("b", {}, `${name ? `${name}, step` : "step"} ${step}`),
      make("span", {}, message), make("small", {}, fix),
    ));
    $(".findings", column).replaceChildren(...(rows.length ? rows : [make("p", { className: stages.train ? "sound" : "" }, verdict)]));
  }

  async function showLayer(card, part, view) {
    const layer = part.layers.find(({ name }) => name === view.layer) ?? { tensors: [], pictures: [] };
    const wanted = view.tensor ?? view.signal;
    const score = ([signal, name]) => 2 * (signal === wanted) + (name === view.name);
    const [tensor] = [...layer.tensors].sort((a, b) => score(b) - score(a));
    $("h2", card).replaceChildren(shown(view.layer), make("small", {}, layer.type ?? "nothing recorded"));
    $(".tensors", card).replaceChildren(...layer.tensors.map((each) => {
      const [signal, name, text] = each;
      return button(each === tensor, () => ask({ tensor: signal, name }), text);
    }));
    const [details, pictures] = await Promise.all([
      tensor ? get("tensor", view.run, view.stage, tensor[0], tensor[1]) : { facts: "", figures: {} },
      layer.pictures.length ? get("pictures", view.run, view.stage, layer.name, nearest(layer.pictures, view.step)) : [],
    ]);
    $(".facts", card).textContent = details.facts;
    $(".pictures", card).replaceChildren(...pictures.map(({ caption, src }) =>
      make("figure", {}, make("figcaption", {}, caption), make("img", { src, alt: caption }))));
    const [box, figures] = [$(".figures", card), Object.values(details.figures)];
    if (box.children.length !== figures.length) clear(box, ...figures.map(() => make("div")));
    const subject = JSON.stringify([view.run, view.stage, tensor]);
    await Promise.all(figures.map((figure, at) => draw(box.children[at], figure, { ...view, subject })));
  }

  // From the user's first choice on, the page no longer turns to a finding by itself.
  const ask = (changes) => set({ touched: true, ...("layer" in changes && { tensor: undefined }), ...changes });

  $("#run").onchange = ({ target }) => set({ run: target.value, touched: false, step: Infinity, layer: undefined });
  for (const id of ["other", "stage", "statistic"]) $(`#${id}`).onchange = ({ target }) => ask({ [id]: target.value });
  $("#signal").onchange = ({ target }) => ask({ signal: target.value, tensor: undefined, name: undefined });
  $("#filter").oninput = ({ target }) => ask({ filter: target.value });
  $("#step").oninput = ({ target }) => ask({ step: steps[target.value] });
  $("#latest").onclick = () => ask({ step: Infinity });
  addEventListener("resize", () => set({}));

  return {
    theme(dark) {
      if (dark === document.documentElement.classList.contains("dark")) return;
      document.documentElement.classList.toggle("dark", dark);
      set({});
    },
    async refresh() {
      try {
        const now = await source("runs");
        if (runs && JSON.stringify(now) === JSON.stringify([...runs]) && !$("#status").textContent) return;
        runs = new Map(now);
        await set({});
      } catch (error) {
        complain(error);
      }
    },
  };
}
