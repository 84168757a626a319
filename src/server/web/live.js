// The live view of the server, from /metrics.
import { request } from "./api.js";
import { $, h, patch } from "./dom.js";
import { bytes, counted, percent, rate, whole } from "./format.js";

const PERIOD_MS = 1000;
const RETRY_MS = 5000;
const POINTS = 60;
const TIERS = { device: "On the device", host: "In host memory", disk: "On disk" };
const USES = {
  weights: "Weights",
  kv: "KV pool",
  state: "State",
  checkpoints: "Checkpoints",
  working: "Working",
};

// Gives a function from a name without `lockstep_`, and perhaps its one label's value, to a sample.
function parseMetrics(text) {
  const samples = new Map();
  const line = /^lockstep_(\w+)(?:\{\w+="(\w+)"\})? (\S+)$/gm;
  for (const [, name, label, value] of text.matchAll(line)) {
    samples.set(`${name} ${label ?? ""}`, Number(value));
  }
  return (name, label = "") => samples.get(`${name} ${label}`) ?? 0;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const show = (id, text) => patch($(id), [text]);

function showShare(id, part, all) {
  $(id).style.width = `${all > 0 ? (100 * part) / all : 0}%`;
}

// A row is a name, a value and perhaps a class.
function showRows(id, rows) {
  const row = ([name, value, kind = ""]) =>
    h("div", {}, [h("dt", { class: kind }, [name]), h("dd", {}, [value])]);
  patch($(id), rows.map(row));
}

function showLanes(metric) {
  const [lanes, used, stalled] = ["", "_used", "_stalled"].map((end) => metric(`lanes${end}`));
  const state = (lane) => (lane < used - stalled ? "busy" : lane < used ? "stalled" : "free");
  const cells = Array.from({ length: lanes }, (_, lane) => h("i", { class: state(lane) }));
  patch($("lane-cells"), cells);
  show("lanes", `${used} of ${lanes}`);
  const waiting = [["Queued", whole(metric("queued"))]];
  if (stalled > 0) waiting.push(["Waiting for pages", whole(stalled)]);
  showRows("lane-rows", waiting);
}

function showAcceptance(metric) {
  const [accepted, drafted] = [metric("accepted_tokens_total"), metric("drafted_tokens_total")];
  show("acceptance", percent(accepted, drafted));
  showShare("acceptance-bar", accepted, drafted);
  showRows("acceptance-rows", [["Drafted tokens", whole(drafted)]]);
}

function showCache(metric) {
  const total = (name) => sum(Object.keys(TIERS).map((tier) => metric(name, tier)));
  const hits = total("cache_hits_total");
  const replies = hits + metric("cache_misses_total");
  show("hits", percent(hits, replies));
  showShare("hits-bar", hits, replies);
  const held = Object.entries(TIERS)
    .filter(([tier]) => metric("cache_bytes", tier) > 0)
    .map(([tier, name]) => [name, bytes(metric("cache_bytes", tier))]);
  showRows("cache-rows", [["Tokens reused", whole(total("cache_reused_tokens_total"))], ...held]);
}

function showMemory(metric) {
  const size = (use) => metric("memory_bytes", use);
  const uses = Object.keys(USES).filter((use) => size(use) > 0);
  const total = sum(uses.map(size));
  show("memory", bytes(total));
  const parts = uses.map((use) => h("i", { id: `use-${use}`, class: use }));
  patch($("memory-bar"), parts);
  for (const use of uses) showShare(`use-${use}`, size(use), total);
  const rows = uses.map((use) => [USES[use], bytes(size(use)), `swatch ${use}`]);
  showRows("memory-rows", rows);

  const [pages, used, swapped] = ["", "_used", "_swapped"].map((end) => metric(`kv_pages${end}`));
  show("pool", percent(used, pages));
  showShare("pool-bar", used, pages);
  const places = [["Pages", `${whole(used)} of ${whole(pages)}`]];
  if (swapped > 0) places.push(["Swapped out", counted(swapped, "page")]);
  showRows("pool-rows", places);
}

let speeds = []; // the latest last
let previous = null;

function showSpeed(metric) {
  const now = { metric, time: performance.now() };
  const { metric: before, time } = previous ?? now;
  previous = now;
  const grown = (name) => Math.max(0, metric(name) - before(name)); // a restart sets them back
  const perSecond = (name) => (1000 * grown(name)) / (now.time - time || 1);
  speeds = [...speeds.slice(1 - POINTS), perSecond("generated_tokens_total")];
  const peak = Math.max(...speeds);
  const left = POINTS - speeds.length;
  const points = speeds.map((speed, i) => `${left + i},${1 - speed / (peak || 1)}`).join(" ");
  $("speed-line").setAttribute("points", points);
  $("speed-area").setAttribute("points", `${left},1 ${points} ${POINTS - 1},1`);
  show("speed", rate(speeds.at(-1)));
  showRows("speed-rows", [
    ["Recent peak", rate(peak)],
    ["Prompt tokens a second", rate(perSecond("prompt_tokens_total"))],
  ]);
}

function showState(text, live) {
  show("state", text);
  $("live").classList.toggle("stale", !live);
}

let timer = null; // null while the view is not polling
let onKeyNeeded;

async function poll() {
  timer = null;
  if (document.hidden || $("live").offsetParent === null) {
    [previous, speeds] = [null, []];
    return;
  }
  timer = 0;
  try {
    const response = await request("metrics", { signal: AbortSignal.timeout(RETRY_MS) });
    const metric = parseMetrics(await response.text());
    for (const part of [showSpeed, showLanes, showAcceptance, showCache, showMemory]) part(metric);
    showState("Live", true);
    timer = setTimeout(poll, PERIOD_MS);
  } catch (error) {
    previous = null;
    const locked = error.status === 401;
    showState(locked ? "Needs a key" : "No connection", false);
    timer = locked ? null : setTimeout(poll, RETRY_MS);
    if (locked) onKeyNeeded();
  }
}

// Polls for as long as the view can be seen. Call it whenever it may have come into sight.
export function watch(keyNeeded) {
  onKeyNeeded = keyNeeded;
  if (timer === null) poll();
}
