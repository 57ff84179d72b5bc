// Runs the page from one file, in which each piece is gzipped JSON in base64.

const pieces = new Map(JSON.parse($("#pieces").textContent).map(([path, packed]) => [JSON.stringify(path), packed]));

const page = start(async (...path) => {
  const packed = pieces.get(JSON.stringify(path));
  if (!packed) return null;
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
});

const dark = matchMedia("(prefers-color-scheme: dark)");
dark.onchange = () => page.theme(dark.matches);
page.theme(dark.matches);
page.refresh();
