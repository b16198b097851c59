// The timeline and the bars.

function drawTimeline() {
  const [context, { left, top, width, height }] = clearCanvas("timeline", 34, 22, 9, 10);
  const x = (index) => left + width * getAxisFraction(index, state.x), y = (score) => top + height * (1 - score);
  const drawScoreLine = (score, color) => drawPolyline(context, [[left, y(score)], [left + width, y(score)]], color);
  for (const score of [0, 0.25, 0.5, 0.75, 1]) {
    drawScoreLine(score, GRID_COLOR);
    drawLabel(context, score, left - 6, y(score), "right");
  }
  for (const trackStart of trackStarts.filter((index) => isVisible(index, state.x))) {
    drawPolyline(context, [[x(trackStart - 0.5), top], [x(trackStart - 0.5), top + height]], MUTED_COLOR);
  }
  const radius = clamp(width / state.span, 1.2, 3);
  keyframes.slice(state.x, state.x + state.span).forEach((keyframe, i) => (
    drawDot(context, x(state.x + i), y(keyframe.score), radius, getStageColor(keyframe.stage))));
  const threshold = getById("threshold").valueAsNumber;
  if (threshold) {
    context.setLineDash([5, 4]);
    drawScoreLine(threshold, TEXT_COLOR);
    context.setLineDash([]);
    drawLabel(context, `threshold ${threshold}`, left + 4, y(threshold) + (threshold > 0.9 ? 9 : -9), "left", TEXT_COLOR);
  }
  const { selected } = state;
  if (selected && isVisible(selected.query.index, state.x)) drawSelectionRing(context, x(selected.query.index), y(selected.score ?? 0));
  for (const [keyframe, fraction] of computeTicks(state.x, width / 70)) drawLabel(context, keyframe.id, left + width * fraction, top + height + 13);
}

addPointerHandlers(
  "timeline",
  ([u, v]) => {
    const { width, height } = getById("timeline").box;
    const visibleKeyframes = keyframes.slice(state.x, state.x + state.span).map((keyframe, i) => [keyframe, getAxisFraction(i, 0)]);
    // Horizontal distance has more weight, so a click above a frame's dot still selects that frame.
    selectFrame(findNearest(visibleKeyframes, ([keyframe, fraction]) => Math.hypot((fraction - u) * width, (1 - keyframe.score - v) * height / 50))?.[0]);
  },
  ([u0], [u1]) => {
    const center = state.x + (state.span * (u0 + u1)) / 2; // The matrix centers on the nearest loop's match.
    const loop = findNearest(loops, ({ query }) => Math.abs(query.index - center));
    zoomMatrix(center, loop ? loop.match.index : center, state.span * Math.abs(u1 - u0));
  },
  drawTimeline,
);

function fillBars(id, rows) {
  const maxValue = Math.max(...rows.map((row) => row.value));
  getById(id).replaceChildren(...rows.flatMap(({ name, value, text, color }) => {
    const bar = createElement("div", [], "bar", color);
    bar.style.width = `${(100 * value) / maxValue}%`;
    return [createElement("span", name), bar, createElement("span", text, "note")];
  }));
}
