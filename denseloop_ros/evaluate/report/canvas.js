// What every panel shares: the data, the selection, and drawing helpers.

const getById = (id) => document.getElementById(id);
const data = JSON.parse(getById("data").textContent);
const formatCount = (number) => number.toLocaleString("en");
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

const STAGES = {
  blank: ["#c5ccd6", "nothing to see"],
  unchanged: ["#c5ccd6", "view unchanged"],
  search: ["#9aa5b4", "search"],
  rerank: ["#4a5568", "re-ranking"],
  geometry: ["#2a7fd4", "geometry"],
  sequence: ["#8e5bd0", "sequence"],
  odometry: ["#0f9b8e", "odometry"],
  cooldown: ["#d9a514", "cooldown"],
  loop: ["#f0541e", "loop"],
  retracted: ["#8a1c4a", "retracted"],
};
const getStageColor = (stage) => STAGES[stage]?.[0] ?? "#c5ccd6";
const TEXT_COLOR = "#1c2430", MUTED_COLOR = "#5b6675", GRID_COLOR = "#e6eaef";

const keyframes = data.keyframes.map(([track, id, stage, score]) => ({ track, id, stage, score }));

// Returns the index of the nearest plotted keyframe of `track`, or -1 if it has none.
function findKeyframeIndex(track, id) {
  let [low, high] = [0, keyframes.length];
  while (low < high) {
    const middle = (low + high) >> 1, keyframe = keyframes[middle];
    if ((keyframe.track - track || keyframe.id - id) <= 0) low = middle + 1;
    else high = middle;
  }
  return [low - 1, low].find((index) => keyframes[index]?.track === track) ?? -1;
}

const makeFrame = ([track, id]) => ({ track, id, index: findKeyframeIndex(track, id) });
const isSameFrame = (a, b) => a?.track === b?.track && a?.id === b?.id;
const formatFrameName = ({ track, id }) => (data.tracks[track] ? `${id} (${data.tracks[track]})` : `${id}`);
const getPairImages = ({ query, match }) => data.frameImages[[query, match].filter(Boolean).map(({ track, id }) => `${track}:${id}`).join(" ")];
const isPublished = ({ stage }) => stage === "loop" || stage === "retracted";
const pairs = data.pairs
  .map(([query, match, stage, score, inliers, chiSquared]) => ({ query: makeFrame(query), match: makeFrame(match), stage, score, inliers, chiSquared }))
  .sort((a, b) => a.query.track - b.query.track || a.query.id - b.query.id);
const allLoops = pairs.filter(isPublished);
let loops = allLoops; // The loops, retracted or not, at or above the threshold control's value.
// A late loop or a retraction changes the outcome that its keyframe was recorded with.
for (const { query, stage, score } of allLoops) {
  if (isSameFrame(keyframes[query.index], query)) Object.assign(keyframes[query.index], { stage, score });
}

// The selected frame's record, and the visible range: `span` keyframes from query index `x` and match index `y`.
const state = { selected: null, x: 0, y: 0, span: Math.max(keyframes.length, 1) };

function decodeBase64(base64) {
  const text = atob(base64), decoded = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) decoded[i] = text.charCodeAt(i);
  return decoded;
}

// Strings in `content` become text nodes, so a user-supplied name cannot inject markup.
function createElement(tag, content, className = "", color = "") {
  const element = document.createElement(tag);
  element.append(...[content].flat());
  element.className = className;
  if (color) element.style.setProperty("--color", color);
  return element;
}

// Clears a canvas, and returns its context and the box inside the margins.
function clearCanvas(id, left = 0, bottom = 0, top = 0, right = 0) {
  const canvas = getById(id), { clientWidth, clientHeight } = canvas;
  canvas.width = clientWidth * devicePixelRatio;
  canvas.height = clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "12px system-ui, sans-serif";
  canvas.box = { left, top, width: clientWidth - left - right, height: clientHeight - top - bottom };
  return [context, canvas.box];
}

function drawLabel(context, text, x, y, align = "center", color = MUTED_COLOR) {
  Object.assign(context, { fillStyle: color, textAlign: align, textBaseline: "middle" });
  context.fillText(text, x, y);
}

function drawPolyline(context, points, color, width = 1) {
  Object.assign(context, { strokeStyle: color, lineWidth: width, lineJoin: "round" });
  context.beginPath();
  points.forEach((point, i) => point && context[points[i - 1] ? "lineTo" : "moveTo"](...point));
  context.stroke();
}

function drawDot(context, x, y, radius, color) {
  context.fillStyle = color;
  // Tiny dots come in thousands, and a square is much quicker to draw.
  if (radius < 1.6) return context.fillRect(x - radius, y - radius, 2 * radius, 2 * radius);
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.fill();
}

function drawSelectionRing(context, x, y) {
  for (const [color, width] of [["#fff", 4], [TEXT_COLOR, 2]]) {
    Object.assign(context, { strokeStyle: color, lineWidth: width });
    context.beginPath();
    context.arc(x, y, 7, 0, 2 * Math.PI);
    context.stroke();
  }
}

// Returns the position of keyframe `index`, from 0 to 1, on an axis that starts at index `first`.
const getAxisFraction = (index, first) => (index + 0.5 - first) / state.span;
const isVisible = (index, first) => index >= first && index < first + state.span;

// Returns about `maxCount` visible keyframes with round ids, each with its position on the axis.
function computeTicks(first, maxCount) {
  const end = Math.min(first + state.span, keyframes.length), gap = state.span / maxCount;
  let tickIndices = [];
  for (const multiple of [1e6, 1e5, 1e4, 1000, 100, 10, 1].flatMap((power) => [5 * power, 2 * power, power])) {
    tickIndices = [];
    for (let index = first; index < end; index++) {
      const crossesMultiple = !index || Math.floor(keyframes[index].id / multiple) !== Math.floor(keyframes[index - 1].id / multiple);
      if (crossesMultiple && tickIndices.every((other) => Math.abs(other - index) >= gap)) tickIndices.push(index);
    }
    if (tickIndices.length > maxCount / 3) break;
  }
  return tickIndices.map((index) => [keyframes[index], getAxisFraction(index, first)]);
}

// The indices of the keyframes at which another camera or session starts.
const trackStarts = keyframes.flatMap((keyframe, i) => (i && keyframe.track !== keyframes[i - 1].track ? [i] : []));

function findNearest(candidates, distance) {
  let best = null, minValue = Infinity;
  for (const candidate of candidates) {
    const value = distance(candidate);
    if (value < minValue) [best, minValue] = [candidate, value];
  }
  return best;
}

// Distinguishes a click from a drag. Both callbacks get positions as fractions of the canvas's box.
function addPointerHandlers(id, click, drag, redraw) {
  const canvas = getById(id);
  let start = null;
  const getFractions = ({ offsetX, offsetY }) => {
    const { left, top, width, height } = canvas.box;
    return [clamp((offsetX - left) / width, 0, 1), clamp((offsetY - top) / height, 0, 1)];
  };
  const hasMoved = (event) => Math.hypot(event.offsetX - start.offsetX, event.offsetY - start.offsetY) > 5;
  canvas.onpointerdown = (event) => {
    start = { offsetX: event.offsetX, offsetY: event.offsetY };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointercancel = () => (start = null);
  canvas.onpointermove = (event) => {
    if (!start || !drag || !hasMoved(event)) return;
    redraw();
    const context = canvas.getContext("2d"), { offsetX: x, offsetY: y } = start;
    context.fillStyle = "#2a7fd444";
    context.fillRect(x, y, event.offsetX - x, event.offsetY - y);
  };
  canvas.onpointerup = (event) => {
    if (start && drag && hasMoved(event)) drag(getFractions(start), getFractions(event));
    else if (start) click(getFractions(event));
    start = null;
  };
}
