// Runs the page from one file, in which Plotly's script and each piece of JSON are gzipped, in base64.

function unpack(packed) {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
  const headers = { "Content-Type": "text/javascript" };
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")), { headers });
}

loadPlotly(unpack($("#plotly").textContent).blob().then(URL.createObjectURL));

const pieces = new Map(JSON.parse($("#pieces").textContent).map(([path, packed]) => [JSON.stringify(path), packed]));
const page = start(async (...path) => {
  const packed = pieces.get(JSON.stringify(path));
  return packed ? unpack(packed).json() : null;
});

const dark = matchMedia("(prefers-color-scheme: dark)");
dark.onchange = () => page.theme(dark.matches);
page.theme(dark.matches);
page.refresh();
