// Keeps a served page current: loads its parts, and asks for it again every few seconds.

const REFRESH_MS = 5000;
// A slow part is asked for less often, so that an open page takes little of the server's time.
const PAUSE_PER_MS = 10;
const TYPING_MS = 150;

async function fetchHtml(address) {
  // An address that holds a password cannot be fetched, and the browser sends it along anyway.
  const response = await fetch(new URL(address, location.origin), { cache: "no-cache" });
  const text = await response.text();
  const page = new DOMParser().parseFromString(text, "text/html");
  if (!response.ok) throw new Error(page.querySelector("header p")?.textContent ?? `The server answered ${response.status}.`);
  return page;
}

const dataOf = (node) => JSON.parse(node.querySelector("script[type='application/json']").textContent);

let library;
const chartLibrary = () =>
  (library ??= new Promise((onload, onerror) =>
    document.head.append(element("script", "", { src: document.querySelector("nav").dataset.library, onload, onerror })),
  ).catch(() => {
    library = undefined;
    throw new Error("The chart library could not be loaded.");
  }));

// Makes the children of `shown` like those of `fresh`, but keeps the nodes that both have. Focus,
// typed text, open details and charts then survive a refresh.
function patch(shown, fresh) {
  const keyOf = (node) => `${node.nodeName} ${node.id || node.dataset?.key || ""}`;
  const spare = new Map();
  for (const node of shown.childNodes) spare.set(keyOf(node), [...(spare.get(keyOf(node)) ?? []), node]);
  const wanted = [...fresh.childNodes].map((node) => updated(spare.get(keyOf(node))?.shift(), node));
  for (const node of [...spare.values()].flat()) node.remove();
  wanted.forEach((node, at) => node === shown.childNodes[at] || shown.insertBefore(node, shown.childNodes[at] ?? null));
}

function updated(old, fresh) {
  if (!old) return fresh;
  if (old.isEqualNode(fresh) || old.matches?.(".chart, .readout, [id$='-key'], [data-scripted]")) return old;
  if (old.nodeType !== Node.ELEMENT_NODE) return Object.assign(old, { nodeValue: fresh.nodeValue });
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  if (!old.dataset.address) patch(old, fresh);
  return old;
}

// By part: the version that it shows, and when it may be asked for again.
const shownVersions = new WeakMap();
const notBefore = new WeakMap();

async function loadPart(node) {
  const { part, address, version } = node.dataset;
  if (shownVersions.get(node) === version || Date.now() < notBefore.get(node)) return;
  const began = Date.now();
  try {
    const fresh = address && (await fetchHtml(address).finally(() => notBefore.set(node, began + PAUSE_PER_MS * (Date.now() - began))));
    if (fresh) patch(node, fresh.body);
    if (node.querySelector(".chart")) await chartLibrary().then(() => DRAW_PART[part](dataOf(node)));
    shownVersions.set(node, version);
  } catch (error) {
    if (!shownVersions.has(node)) node.replaceChildren(element("section", `This part could not be shown. ${error.message}`, { className: "note" }));
  }
}

// One after another, so that what stands first on the page is drawn first.
async function loadParts() {
  if (document.querySelector("[data-part]")) chartLibrary().catch(() => {});
  for (const node of document.querySelectorAll("[data-part]")) await loadPart(node);
}

let lastAnswer = new Date();

async function refresh() {
  const address = location.pathname + location.search;
  try {
    const fresh = await fetchHtml(address);
    if (address !== location.pathname + location.search) return;
    const focused = document.activeElement;
    patch(byId("page"), fresh.getElementById("page"));
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
    document.title = fresh.title;
    [byId("offline").hidden, lastAnswer] = [true, new Date()];
  } catch (error) {
    const cause = error instanceof TypeError ? "The server does not answer." : error.message;
    Object.assign(byId("offline"), { hidden: false, textContent: `${cause} This page is from ${lastAnswer.toLocaleTimeString()}.` });
  }
}

// A slow part must not hold up the verdict, so a refresh does not wait for the parts.
let loading;
const startLoadingParts = () => (loading ??= loadParts().finally(() => (loading = undefined)));

async function keepCurrent() {
  for (;;) {
    await new Promise((resume) => setTimeout(resume, REFRESH_MS));
    if (document.hidden) continue;
    await refresh();
    startLoadingParts();
  }
}

let typing;
byId("search")?.addEventListener("input", ({ currentTarget: form }) => {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history.replaceState(null, "", query.size ? `?${query}` : location.pathname);
  clearTimeout(typing);
  typing = setTimeout(refresh, TYPING_MS);
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input") || !byId("search")) return;
  event.preventDefault();
  byId("search").q.focus();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());

startLoadingParts().then(() => (document.body.dataset.ready = "true"));
keepCurrent();
