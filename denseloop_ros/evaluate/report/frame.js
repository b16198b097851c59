// The selected frame: its outcome, the reason, and its images.

const OUTCOMES = {
  loop: "a loop", retracted: "a retracted loop", blank: "not a keyframe", unchanged: "not a keyframe", skipped: "skipped", unknown: "no record" };
const formatOutcome = ({ stage }) => OUTCOMES[stage] ?? `stopped at ${STAGES[stage][1]}`;
const getSeriesNames = (track) => [`track ${track}`, `camera ${data.cameras[track]}`];

// Returns the lowest and highest id of `track`, or null for a track of another run.
function getIdRange(track) {
  const [processed, skipped] = getSeriesNames(track).map((series) => data.frameLog.flatMap(([idRanges]) => idRanges[series] ?? []));
  return processed.length ? [Math.min(...processed, ...skipped), Math.max(...processed, ...skipped)] : null;
}

async function inflateJson(base64) {
  const stream = new Blob([decodeBase64(base64)]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

// A frame's last row is its final outcome.
async function findLoggedRecord({ track, id }) {
  for (const series of getSeriesNames(track)) {
    for (const [idRanges, rows] of [...data.frameLog].reverse()) {
      if (!(idRanges[series]?.[0] <= id && id <= idRanges[series][1])) continue;
      const row = (await inflateJson(rows)).reverse().find((each) => each[0] === series && each[1] === id);
      if (!row) continue;
      const [, , stage, reason, match, score, inliers, chiSquared] = row;
      return { query: makeFrame([track, id]), match: match && makeFrame(match), stage, reason, score, inliers, chiSquared };
    }
  }
}

async function findFrameRecord({ track, id }) {
  const record = await findLoggedRecord({ track, id }), pair = pairs.find(({ query }) => isSameFrame(query, { track, id }));
  const isOutdated = pair && isPublished(pair) && pair.stage !== record?.stage; // The log was full by then.
  if (record) return isOutdated ? pair : record;
  return { query: { track, id, index: -1 }, stage: "unknown", ...pair, reason: explainMissingRecord(track, id) };
}

function explainMissingRecord(track, id) {
  const [first, last] = getIdRange(track) ?? [];
  if (!Number.isInteger(id)) return "a frame's id is a whole number";
  if (id >= first && id <= last) return "it never reached the detector, because it was damaged, dropped or not sent";
  if (data.omittedCount && !(id < first)) return `the report was full, and holds no reasons for the last ${formatCount(data.omittedCount)} frames of the run`;
  return first === undefined ? "the run has no frames" : `the run has no such frame: its ids go from ${first} to ${last}`;
}

let requestedFrame = null; // The frame last requested. Its record is decompressed asynchronously.

async function showFrame({ track, id }) {
  const request = requestedFrame = { track, id };
  getById("track").value = track;
  if (getById("find").valueAsNumber !== id) getById("find").value = id;
  getById("pair-panel").ariaBusy = true;
  const record = await findFrameRecord(request);
  if (request !== requestedFrame) return;
  state.selected = record;
  await drawAll();
  if (request === requestedFrame) getById("pair-panel").ariaBusy = false;
}

function selectFrame(frame) {
  if (frame) showFrame(frame);
  else drawAll();
  saveStateToUrl(true);
}

async function loadImage(index) {
  const image = Object.assign(new Image(), { src: `data:image/jpeg;base64,${data.images[index]}` });
  return image.decode().then(() => image, () => null);
}

function describeGate({ stage, chiSquared }) {
  if (chiSquared == null) return stage === "loop" && "The pose graph had no prediction to test it against.";
  const subject = { loop: "The pose graph accepted it, with", retracted: "When it was published, it had" }[stage] ?? "Against the pose graph, it has";
  return `${subject} a chi-squared of ${chiSquared.toFixed(2)}.`;
}

function describeRecord(record) {
  const { stage, reason, match, score, inliers } = record;
  return [
    reason && `${reason[0].toUpperCase()}${reason.slice(1)}.`,
    match && `Its ${isPublished(record) ? "match" : "best candidate"} is frame ${formatFrameName(match)}, with a score of ${score.toFixed(3)} and ${inliers} inliers.`,
    describeGate(record),
    stage === "loop" && score < getById("threshold").valueAsNumber && "The threshold chosen above would remove it.",
  ].filter(Boolean).join(" ");
}

async function drawFrame() {
  const record = state.selected, frameImages = record && getPairImages(record);
  const [query, match] = frameImages ? await Promise.all(frameImages.slice(0, 2).map((index) => data.images[index] && loadImage(index))) : [];
  if (record !== state.selected) return;
  getById("pair-title").textContent = record ? `Frame ${formatFrameName(record.query)}: ${formatOutcome(record)}` : "No frames";
  getById("pair-note").textContent = record ? describeRecord(record) : "";
  const role = record && isPublished(record) ? "Its match" : "Its best candidate";
  const captions = [query && `Frame ${formatFrameName(record.query)}`, query && match && `${role}, frame ${formatFrameName(record.match)}`];
  getById("captions").replaceChildren(...captions.filter(Boolean).map((text) => createElement("span", text)));

  const [context, { width, height }] = clearCanvas("pair");
  if (!query) {
    context.fillStyle = "#f3f5f8";
    context.fillRect(0, 0, width, height);
    return drawLabel(context, "The report holds no picture of this frame.", width / 2, height / 2);
  }
  const images = [query, match].filter(Boolean), slotWidth = width / images.length;
  const [toQueryPixels, toMatchPixels] = images.map((image, i) => {
    const scale = Math.min((slotWidth - 6) / image.width, height / image.height);
    const [w, h] = [image.width * scale, image.height * scale];
    const [x, y] = [slotWidth * (i + 0.5) - w / 2, (height - h) / 2];
    context.imageSmoothingQuality = "high";
    context.drawImage(image, x, y, w, h);
    return (u, v) => [x + (w * u) / 255, y + (h * v) / 255];
  });
  const points = match && getById("points").checked ? decodeBase64(frameImages[2]) : [];
  for (let i = 0; i < points.length; i += 4) {
    const ends = [toQueryPixels(points[i], points[i + 1]), toMatchPixels(points[i + 2], points[i + 3])];
    const hue = (points[i] * 300) / 255; // Both ends share a hue, which varies with x in the query.
    drawPolyline(context, ends, `hsl(${hue} 95% 60% / 0.35)`);
    for (const end of ends) {
      drawDot(context, ...end, 3.2, "#000a");
      drawDot(context, ...end, 2.2, `hsl(${hue} 95% 60%)`);
    }
  }
}
