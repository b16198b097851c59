// The page's state is stored in the URL fragment, so that Back, a reload and a copied link all restore it.

const MENU_IDS = ["kind", "order"];

function getPageSettings() {
  return {
    ...Object.fromEntries([...MENU_IDS, "threshold"].map((id) => [id, getById(id).value])),
    points: `${getById("points").checked}`,
    zoom: `${state.x},${state.y},${state.span}`,
  };
}

// With `asHistoryEntry`, Back returns to the previous state.
function saveStateToUrl(asHistoryEntry = false) {
  const changed = Object.entries(getPageSettings()).filter(([name, value]) => value !== defaults[name]);
  const frame = requestedFrame ? [["frame", requestedFrame.id], ...(requestedFrame.track ? [["track", requestedFrame.track]] : [])] : [];
  const fragment = `#${new URLSearchParams([...frame, ...changed])}`;
  if (fragment !== location.hash) history[asHistoryEntry ? "pushState" : "replaceState"](null, "", fragment);
}

function restoreStateFromUrl() {
  const settings = { ...defaults, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  for (const id of MENU_IDS) {
    getById(id).value = settings[id];
    if (!getById(id).value) getById(id).value = defaults[id];
  }
  getById("threshold").value = +settings.threshold || defaults.threshold;
  getById("points").checked = settings.points !== "false";
  const [x, y, span] = settings.zoom.split(",").map((text) => parseInt(text, 10)), keyframeCount = Math.max(keyframes.length, 1);
  state.span = clamp(span || keyframeCount, 1, keyframeCount);
  [state.x, state.y] = [x, y].map((index) => clamp(index || 0, 0, keyframeCount - state.span));
  updateList();

  const track = data.tracks[settings.track] === undefined ? 0 : +settings.track, start = getIdRange(0);
  const frameInUrl = Number.isFinite(parseFloat(settings.frame)) && { track, id: parseFloat(settings.frame) };
  const frame = frameInUrl || listedPairs[0]?.query || (start && { track: 0, id: start[0] });
  if (frame) showFrame(frame);
  else drawAll();
}
