// The similarity matrix. It is computed here from the hashes, so that a zoom shows full detail.

const HASH_WORDS = 32, MATRIX_PIXELS = 600;
const hashes = new Int32Array(decodeBase64(data.hashes).buffer);

function computeHammingDistance(a, b) {
  let total = 0;
  for (let word = 0; word < HASH_WORDS; word++) {
    let bits = hashes[a * HASH_WORDS + word] ^ hashes[b * HASH_WORDS + word];
    bits -= (bits >>> 1) & 0x55555555;
    bits = (bits & 0x33333333) + ((bits >>> 2) & 0x33333333);
    total += Math.imul((bits + (bits >>> 4)) & 0x0f0f0f0f, 0x01010101) >>> 24;
  }
  return total;
}

let shading = null; // Computed once for the whole run, so that zooming does not change the colors.
let cachedMatrix = { key: "" };

function renderMatrixImage() {
  const key = `${state.x} ${state.y} ${state.span}`;
  if (cachedMatrix.key === key) return cachedMatrix.canvas;
  const size = Math.min(state.span, MATRIX_PIXELS), distances = new Uint16Array(size * size);
  const getOffset = (pixel) => Math.floor((pixel * state.span) / size);
  for (let row = 0; row < size; row++) {
    for (let column = 0; column < size; column++) {
      distances[row * size + column] = computeHammingDistance(state.x + getOffset(column), state.y + getOffset(row));
    }
  }
  if (!shading) {
    const sorted = distances.slice().sort(), getQuantile = (fraction) => sorted[Math.floor(fraction * (sorted.length - 1))];
    shading = { far: getQuantile(0.7), near: getQuantile(Math.min(1 / size + 0.002, 0.5)) }; // `near` excludes the diagonal.
  }
  const image = new ImageData(size, size), range = Math.max(shading.far - shading.near, 1);
  const palette = new Uint32Array(32 * HASH_WORDS + 1), pixels = new Uint32Array(image.data.buffer);
  palette.forEach((_, distance) => {
    const similarity = clamp((shading.far - distance) / range, 0, 1) ** 1.6;
    new Uint8Array(palette.buffer).set([247 - 231 * similarity, 250 - 200 * similarity, 253 - 148 * similarity, 255], 4 * distance);
  });
  for (let i = 0; i < pixels.length; i++) pixels[i] = palette[distances[i]];
  const canvas = Object.assign(document.createElement("canvas"), { width: size, height: size });
  canvas.getContext("2d").putImageData(image, 0, 0);
  cachedMatrix = { key, canvas };
  return canvas;
}

const isInMatrix = ({ query, match }) => isVisible(query.index, state.x) && isVisible(match?.index, state.y);

function drawMatrix() {
  const [context, { left, top, width, height }] = clearCanvas("matrix", 52, 46, 6);
  if (!keyframes.length) return drawLabel(context, "No keyframes", left + width / 2, height / 2);
  const x = (index) => left + width * getAxisFraction(index, state.x);
  const y = (index) => top + height * getAxisFraction(index, state.y);
  context.imageSmoothingEnabled = state.span > width;
  context.drawImage(renderMatrixImage(), left, top, width, height);
  for (const trackStart of trackStarts) {
    if (isVisible(trackStart, state.x)) drawPolyline(context, [[x(trackStart - 0.5), top], [x(trackStart - 0.5), top + height]], MUTED_COLOR);
    if (isVisible(trackStart, state.y)) drawPolyline(context, [[left, y(trackStart - 0.5)], [left + width, y(trackStart - 0.5)]], MUTED_COLOR);
  }
  const radius = clamp((0.35 * width) / state.span, 1.3, 5);
  for (const loop of loops.filter(isInMatrix)) {
    drawDot(context, x(loop.query.index), y(loop.match.index), radius, getStageColor(loop.stage));
  }
  const { selected } = state;
  if (selected && isInMatrix(selected)) drawSelectionRing(context, x(selected.query.index), y(selected.match.index));

  for (const [keyframe, fraction] of computeTicks(state.x, width / 50)) drawLabel(context, keyframe.id, left + width * fraction, top + height + 12);
  for (const [keyframe, fraction] of computeTicks(state.y, height / 50)) drawLabel(context, keyframe.id, left - 5, top + height * fraction, "right");
  drawLabel(context, "query frame", left + width / 2, top + height + 32);
  context.rotate(-Math.PI / 2);
  drawLabel(context, "match frame", -top - height / 2, 6);
}

function zoomMatrix(centerX, centerY, span) {
  state.span = Math.min(Math.max(Math.round(span), 10), Math.max(keyframes.length, 1));
  const getFirstIndex = (center) => Math.round(clamp(center - state.span / 2, 0, keyframes.length - state.span));
  Object.assign(state, { x: getFirstIndex(centerX), y: getFirstIndex(centerY) });
  drawAll();
  saveStateToUrl();
}

addPointerHandlers(
  "matrix",
  ([u, v]) => {
    const getDistancePx = ({ query, match }) => (
      getById("matrix").box.width * Math.hypot(getAxisFraction(query.index, state.x) - u, getAxisFraction(match.index, state.y) - v));
    const loop = findNearest(loops.filter(isInMatrix), getDistancePx);
    selectFrame(loop && getDistancePx(loop) <= 5 ? loop.query : keyframes[state.x + Math.min(Math.floor(u * state.span), state.span - 1)]);
  },
  ([u0, v0], [u1, v1]) => zoomMatrix(
    state.x + (state.span * (u0 + u1)) / 2,
    state.y + (state.span * (v0 + v1)) / 2,
    state.span * Math.max(Math.abs(u1 - u0), Math.abs(v1 - v0))),
  drawMatrix,
);
