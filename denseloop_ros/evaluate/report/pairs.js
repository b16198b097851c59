// The list of loops and near misses, and the threshold that filters the loops.

const ROWS_PER_PAGE = 10;
const isRetracted = (pair) => pair.stage === "retracted";
const COMPARATORS = {
  time: () => 0,
  graph: (a, b) => isRetracted(b) - isRetracted(a) || (b.chiSquared ?? -1) - (a.chiSquared ?? -1),
  weakest: (a, b) => a.score - b.score,
  strongest: (a, b) => b.score - a.score,
};
const nearMisses = pairs.filter((pair) => !isPublished(pair));
const KINDS = {
  loop: ["Loops", () => loops],
  pictured: ["Loops with pictures", () => loops.filter(getPairImages)],
  retracted: ["Retracted loops", () => loops.filter(isRetracted)],
  miss: ["Near misses", () => nearMisses],
};
let listedPairs = [];
let firstRow = 0;

function fillKinds() {
  if (allLoops.every(getPairImages)) delete KINDS.pictured;
  if (!allLoops.some(isRetracted)) delete KINDS.retracted;
  for (const stage of new Set(nearMisses.map((pair) => pair.stage))) {
    KINDS[stage] = [`– ${STAGES[stage][1]}`, () => nearMisses.filter((pair) => pair.stage === stage)];
  }
  for (const kind of Object.keys(KINDS)) getById("kind").add(new Option("", kind));
  if (KINDS.pictured) getById("kind").value = "pictured";
  if (allLoops.some((loop) => isRetracted(loop) || loop.chiSquared !== null)) getById("order").value = "graph";
  if (!allLoops.length) [getById("kind").value, getById("order").value] = ["miss", "strongest"];
}

function updateList() {
  const threshold = getById("threshold").valueAsNumber, total = data.stages.loop ?? 0;
  const remaining = data.loopScores.reduce((sum, [score, number]) => sum + (score >= threshold ? number : 0), 0);
  getById("remaining").textContent = `At ${threshold.toFixed(3)}, ${formatCount(remaining)} of ${formatCount(total)} loops remain.`;
  loops = allLoops.filter((loop) => loop.score >= threshold);
  for (const option of getById("kind").options) {
    const [name, getPairs] = KINDS[option.value];
    option.text = `${name} (${formatCount(getPairs().length)})`;
  }
  listedPairs = [...KINDS[getById("kind").value][1]()].sort(COMPARATORS[getById("order").value]);
  firstRow = 0;
}

const findSelectedRow = () => listedPairs.findIndex((pair) => isSameFrame(pair.query, requestedFrame));

// Returns the frame `rows` further down the list. From an unlisted frame, a single step gives the page's first row.
function getFrameAtRowOffset(rows) {
  const row = findSelectedRow() < 0 ? firstRow + (Math.abs(rows) > 1 ? rows : 0) : findSelectedRow() + rows;
  return listedPairs[clamp(row, 0, listedPairs.length - 1)]?.query;
}

function formatStatus(pair) {
  if (pair.stage === "loop") return pair.chiSquared === null ? "accepted, untested" : "accepted";
  return isRetracted(pair) ? "retracted" : formatOutcome(pair);
}

function drawList() {
  const selected = findSelectedRow(), hadFocus = getById("rows").contains(document.activeElement);
  if (selected >= 0) firstRow = ROWS_PER_PAGE * Math.floor(selected / ROWS_PER_PAGE);
  const page = listedPairs.slice(firstRow, firstRow + ROWS_PER_PAGE);
  getById("page").textContent = page.length ? `${formatCount(firstRow + 1)}–${formatCount(firstRow + page.length)}` : "";
  getById("rows").replaceChildren(...page.map((pair) => {
    const cells = [createElement("button", formatFrameName(pair.query)), formatFrameName(pair.match), pair.score.toFixed(3),
      `${pair.inliers}`, pair.chiSquared?.toFixed(2) ?? "–", createElement("span", formatStatus(pair), "key", getStageColor(pair.stage))];
    const row = createElement("tr", cells.map((cell) => createElement("td", cell)), pair === listedPairs[selected] ? "selected" : "");
    row.onclick = () => selectFrame(pair.query);
    return row;
  }));
  if (hadFocus) getById("rows").querySelector(".selected button")?.focus({ preventScroll: true });
}
