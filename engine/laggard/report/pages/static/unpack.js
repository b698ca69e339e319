// Unpacks the chart library and the page's data, then hands over to the page's own `start`.

async function unpacked(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

Promise.all([unpacked("packed-library"), unpacked("packed-data")]).then(async ([library, data]) => {
  document.head.append(element("script", library));
  await start(JSON.parse(data));
  document.body.dataset.ready = "true";
});
