// Fills the page, and connects its controls.

function drawAll() {
  drawMatrix();
  drawTimeline();
  drawPaths();
  drawList();
  return drawFrame();
}

function fillSummary() {
  const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
  const stages = Object.keys(STAGES).filter((stage) => data.stages[stage]);
  const frames = sum(Object.values(data.stages)), times = Object.entries(data.timings);
  const formatMs = (seconds) => `${(1000 * seconds).toFixed(1)} ms`;
  const totals = [
    ["Frames", formatCount(frames)],
    ["Keyframes", formatCount(frames - (data.stages.blank ?? 0) - (data.stages.unchanged ?? 0))],
    ["Loops", formatCount(data.stages.loop ?? 0)],
    ...(data.stages.retracted ? [["Retracted", formatCount(data.stages.retracted)]] : []),
    ["Work per frame", formatMs(sum(times.map(([, [, total]]) => total)) / (frames || 1))],
  ];
  document.title = getById("title").textContent = data.title;
  getById("totals").append(...totals.map(([name, value]) => createElement("div", [createElement("dt", name), createElement("dd", value)])));
  fillBars("stages", stages.map((stage) => ({
    name: STAGES[stage][1], value: data.stages[stage], text: formatCount(data.stages[stage]), color: getStageColor(stage) })));
  fillBars("times", times.map(([name, [callCount, total, maxSeconds]]) => ({
    name: STAGES[name]?.[1] ?? name, value: total, color: "#2a7fd4",
    text: `${formatMs(total / callCount)} × ${formatCount(callCount)}, longest ${formatMs(maxSeconds)}` })));

  const makeLegendEntry = (name, color) => createElement("span", name, "key", color);
  const plotted = stages.filter((stage) => keyframes.some((keyframe) => keyframe.stage === stage));
  getById("legend").append(...plotted.map((stage) => makeLegendEntry(STAGES[stage][1], getStageColor(stage))));
  getById("path-legend").append(makeLegendEntry("path", PATH_COLOR), makeLegendEntry("loop", getStageColor("loop")));
  if (data.stages.retracted) getById("path-legend").append(makeLegendEntry("retracted", getStageColor("retracted")));
  getById("path-panel").hidden = !paths.length;

  const otherRunLoopCount = loops.filter((loop) => loop.match.index < 0).length;
  const shownTracks = [...new Set(keyframes.map((keyframe) => keyframe.track))];
  getById("matrix-note").textContent = [
    "Darker keyframes have more alike hashes; orange dots are loops. Click to choose a frame, and drag to zoom. The ← and → keys step through the list.",
    shownTracks.length > 1 && `In turn: ${shownTracks.slice(0, 12).map((track) => data.tracks[track]).join(", ")}.`,
    data.stride > 1 && `One keyframe in ${data.stride} is shown.`,
    loops.length < (data.stages.loop ?? 0) + (data.stages.retracted ?? 0) && `${formatCount(loops.length)} of the loops are shown.`,
    otherRunLoopCount && `${formatCount(otherRunLoopCount)} loops match frames of other runs, which are not in the matrix.`,
  ].filter(Boolean).join(" ");
}

function fillControls() {
  const minScore = Math.min(data.threshold ?? 1, data.loopScores[0]?.[0] ?? data.threshold ?? 0);
  getById("threshold").min = getById("threshold").value = Math.floor(minScore * 1000 + 1e-6) / 1000;
  data.tracks.forEach((name, track) => getIdRange(track) && getById("track").add(new Option(name, track)));
  getById("track").hidden = getById("track").length < 2;
  fillKinds();
}

function selectFirstRow() {
  updateList();
  selectFrame(listedPairs[0]?.query ?? state.selected?.query);
}

function showTypedFrame() {
  const id = getById("find").valueAsNumber;
  if (!Number.isNaN(id)) showFrame({ track: +getById("track").value, id });
}

function zoomIn() {
  const { query, match } = state.selected ?? {}, middle = state.x + state.span / 2;
  const x = query?.index >= 0 ? query.index : middle;
  zoomMatrix(x, match?.index >= 0 ? match.index : x, state.span / 3);
}

getById("kind").onchange = getById("order").onchange = selectFirstRow;
getById("points").oninput = drawFrame;
getById("threshold").oninput = () => {
  updateList();
  drawAll();
};
getById("points").onchange = getById("threshold").onchange = () => saveStateToUrl();
getById("previous").onclick = () => selectFrame(getFrameAtRowOffset(-ROWS_PER_PAGE));
getById("next").onclick = () => selectFrame(getFrameAtRowOffset(ROWS_PER_PAGE));
getById("zoom").onclick = zoomIn;
getById("unzoom").onclick = () => zoomMatrix(0, 0, keyframes.length);
getById("find").oninput = getById("track").oninput = showTypedFrame;
getById("find").onchange = getById("track").onchange = () => saveStateToUrl(true);

// Browsers rate-limit URL changes, so the state is saved only when a held key is released.
const getRowOffset = ({ key, target, altKey, metaKey, ctrlKey }) => (
  !(altKey || metaKey || ctrlKey || target.matches("select, #find, #threshold")) && { ArrowLeft: -1, ArrowRight: 1 }[key]);
addEventListener("keydown", (event) => getRowOffset(event) && listedPairs.length && showFrame(getFrameAtRowOffset(getRowOffset(event))));
addEventListener("keyup", (event) => getRowOffset(event) && saveStateToUrl());
onresize = drawAll;
onpopstate = restoreStateFromUrl;

fillSummary();
fillPaths();
fillControls();
const defaults = getPageSettings();
restoreStateFromUrl();
