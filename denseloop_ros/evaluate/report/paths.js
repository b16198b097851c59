// The path from above: before and after correction, side by side and at one scale.

const PATH_COLOR = "#2a7fd4", LOOP_CLICK_RADIUS_PX = 5;
const CAPTIONS = {
  odometry: "The odometry. Each orange line joins two frames that show the same place. Click one to open it.",
  before: "Before: the odometry. Each orange line joins two frames that show the same place. Click one to open it.",
  after: "After: the path corrected by the loops.",
};
const paths = data.paths.map(({ name, positions, polyline }) => {
  const starts = new Set(trackStarts);
  const points = polyline ?? positions.flatMap((position, i) => (starts.has(i) ? [null, position] : [position]));
  return { name, positions, points, id: `path-${name}` };
});
const pathBounds = [0, 1].map((axis) => paths.flatMap((path) => path.points).filter(Boolean).reduce(
  ([low, high], point) => [Math.min(low, point[axis]), Math.max(high, point[axis])], [Infinity, -Infinity]));

function fillPaths() {
  for (const path of paths) {
    const canvas = Object.assign(createElement("canvas", []), { id: path.id, role: "img", ariaLabel: CAPTIONS[path.name] });
    getById("paths").append(createElement("figure", [canvas, createElement("figcaption", CAPTIONS[path.name], "note")]));
    addPointerHandlers(path.id, ([u, v]) => selectFrame(findClickedFrame(path, [u * canvas.box.width, v * canvas.box.height])));
  }
}

const getEndpoints = (path, { query, match }) => [query, match].map((frame) => path.toPixels(path.positions[frame?.index]));

// Without an `end`, it is the distance to `start`.
function computeSegmentDistance([x, y], start, end) {
  if (!start) return Infinity;
  const [x0, y0] = start, [x1, y1] = end ?? start, [dx, dy] = [x1 - x0, y1 - y0];
  const fraction = clamp(((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1), 0, 1);
  return Math.hypot(x - x0 - fraction * dx, y - y0 - fraction * dy);
}

// Returns the query of the loop whose line is at `pixel`, or else the nearest keyframe.
function findClickedFrame(path, pixel) {
  const getLoopDistance = (loop) => computeSegmentDistance(pixel, ...getEndpoints(path, loop));
  const loop = findNearest(loops, getLoopDistance);
  if (loop && getLoopDistance(loop) <= LOOP_CLICK_RADIUS_PX) return loop.query;
  return keyframes[findNearest(keyframes.keys(), (index) => computeSegmentDistance(pixel, path.toPixels(path.positions[index])))];
}

function drawPaths() {
  for (const path of paths) drawPath(path);
}

function drawPath(path) {
  const [context, { width, height }] = clearCanvas(path.id), [[x0, x1], [y0, y1]] = pathBounds;
  const scale = Math.min((width - 24) / (x1 - x0 || 1), (height - 50) / (y1 - y0 || 1));
  path.toPixels = (point) => point && [
    width / 2 + (point[0] - (x0 + x1) / 2) * scale, height / 2 - 12 - (point[1] - (y0 + y1) / 2) * scale];
  drawPolyline(context, path.points.map(path.toPixels), PATH_COLOR, 1.5);
  const drawn = new Set(); // On a long run, many loops fall on one pixel.
  for (const loop of loops) {
    const [query, match] = getEndpoints(path, loop), pixels = [query, match].flat().map(Math.round).join() + loop.stage;
    if (!query || drawn.has(pixels)) continue;
    drawn.add(pixels);
    drawPolyline(context, [query, match], getStageColor(loop.stage));
    drawDot(context, ...query, 1.8, getStageColor(loop.stage));
  }
  const selectedEnds = state.selected ? getEndpoints(path, state.selected) : [];
  if (state.selected && isPublished(state.selected)) drawPolyline(context, selectedEnds, TEXT_COLOR, 2);
  for (const end of selectedEnds) if (end) drawSelectionRing(context, ...end);
  const scaleBarMeters = 10 ** Math.floor(Math.log10(width / 3 / scale));
  drawPolyline(context, [[4, height - 8], [4 + scaleBarMeters * scale, height - 8]], TEXT_COLOR, 2);
  drawLabel(context, `${+scaleBarMeters.toPrecision(1)} m`, 10 + scaleBarMeters * scale, height - 8, "left");
}
