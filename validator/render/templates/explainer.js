// The explainer's UI. All text is set through textContent, so that a saved score cannot inject markup.
const getElement = (id) => document.getElementById(id);
const pageDataJson = getElement("data").textContent;
const pageData = JSON.parse(pageDataJson);
const INPUT_FIELDS = ["raw", "floor", "ceiling"];
const LABEL_SIZE = 12;  // of one row number on the skill curve, in SVG units
const SAVED_BOARD_ID = "saved score";
// All user input. The controls are rendered from it, so they are always consistent with the computed values.
const state = loadInitialState();
let board;

const translate = (key, values = {}) => pageData.words[key][state.language].replace(/\{(\w+)\}/g, (_, name) => values[name]);
const formatNumber = (value, digits = 4) => String(Number(value.toPrecision(digits)));
const getField = (name, key) => getElement(`${name}-${key}`);

// The state is stored in history.state, which persists across back navigation and reloads. If the page was regenerated
// with different data, only the language is restored.
function loadInitialState() {
  if (history.state?.source === pageDataJson) return history.state;
  const language = history.state?.language ?? (navigator.language.startsWith("ko") ? "ko" : "en");
  const files = pageData.saved ? extractScoredFiles(pageData.saved) : [];
  const initialBoard = pageData.boards.find(({ id }) => id === pageData.first) ?? pageData.boards[0];
  const boardId = files.length ? SAVED_BOARD_ID : initialBoard.id;
  return { source: pageDataJson, language, files, file: 0, board: boardId, typed: {}, stage: "", isRefused: false };
}

function updateState(changes, render = renderPage) {
  Object.assign(state, changes);
  render();
  history.replaceState(state, "");
}

function appendElement(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

// Seven significant digits remove the floating-point error of a mean, as in -6.907799999999999.
function formatInitialValue(metric, key) {
  const value = key === "raw" && !metric.saved ? metric.floor : metric[key];
  return Number.isFinite(value) ? formatNumber(value, 7) : "NaN";
}

function isEdited(name, key) {
  return !Object.is(parseValue(getField(name, key).value), parseValue(formatInitialValue(board.metrics[name], key)));
}

function populateSelect(select, options, selectedValue) {
  select.replaceChildren();
  for (const [value, text] of options) appendElement(select, "option", { value }, text);
  select.value = selectedValue;
}

function renderPage() {
  board = state.board === SAVED_BOARD_ID
    ? buildSavedBoard(state.files[state.file], pageData.boards)
    : pageData.boards.find(({ id }) => id === state.board);
  document.documentElement.lang = getElement("language").value = state.language;
  document.title = `vecheck: ${translate("title")}`;
  for (const element of document.querySelectorAll("[data-word]")) element.textContent = translate(element.dataset.word);
  const boardOptions = pageData.boards.map(({ id, name, isTask }) => [id, isTask ? translate("task_option", { name }) : name]);
  if (state.files.length) boardOptions.unshift([SAVED_BOARD_ID, translate("saved_option", state.files[state.file])]);
  populateSelect(getElement("board"), boardOptions, state.board);
  populateSelect(getElement("file"), state.files.map(({ total, path }, index) => [index, `${total.toFixed(2)} · ${path}`]), state.file);
  getElement("file").parentElement.hidden = !board.file || state.files.length < 2;
  getElement("refused").textContent = state.isRefused ? translate("not_a_score") : "";
  getElement("messages").replaceChildren();
  for (const { isWarning, text } of board.file?.messages ?? []) {
    appendElement(getElement("messages"), "p", { class: isWarning ? "finding warning" : "muted" }, text);
  }
  getElement("stage").value = state.stage;
  getElement("rows").replaceChildren();
  Object.entries(board.metrics).forEach(renderMetricRow);
  renderScore();
  renderStageResult();
}

function renderMetricRow([name, metric], index) {
  const row = appendElement(getElement("rows"), "tr");
  const description = `${translate(metric.better)} · ${translate("weight")} ${formatNumber(metric.weight)}`;
  const header = appendElement(row, "th", { scope: "row" }, `${index + 1}. ${name}`);
  appendElement(header, "span", { class: "muted" }, description);
  for (const key of INPUT_FIELDS) {
    const id = `${name}-${key}`;
    const cell = appendElement(row, "td", { "data-label": translate(key) });
    const input = appendElement(cell, "input", { id, autocomplete: "off", "aria-label": `${name}: ${translate(key)}` });
    input.value = state.typed[id] ?? formatInitialValue(metric, key);
  }
  for (const key of ["steps", "skill", "points"]) {
    appendElement(row, "td", { id: `${name}-${key}`, "data-label": translate(key), class: key === "steps" ? key : "number" });
  }
}

function formatSteps(row) {
  if (row.errorKey) return translate(row.errorKey);
  const penalty = row.gate < 1 ? `; ${translate("gated", { gate: formatNumber(row.gate) })}` : "";
  if (row.isSaved && board.file.groups > 1) return translate("mean_of_groups", board.file) + penalty;
  if (row.isSaved && board.file.seeds > 1) return translate("mean_of_seeds", board.file) + penalty;
  const { gap, shortfall, errorKey } = computeSkill(row);
  if (errorKey) return translate(errorKey);
  if (!Number.isFinite(row.raw)) return translate("explicit_nan");
  const absolute = row.better === "nearer-zero" ? `|${formatNumber(row.raw)}| = ${formatNumber(Math.abs(row.raw))}; ` : "";
  return absolute + translate("arithmetic", { gap: formatNumber(gap), shortfall: formatNumber(shortfall) }) + penalty;
}

// Describe the source of the displayed values, or state that they were edited.
function formatOrigin() {
  const isAnyEdited = (keys) => Object.keys(board.metrics).some((name) => keys.some((key) => isEdited(name, key)));
  if (!board.file) return translate(isAnyEdited(["floor", "ceiling"]) ? "edited_anchors" : board.origin, board);
  const keys = [isAnyEdited(INPUT_FIELDS) ? "edited_saved" : "from_saved"];
  if (board.file.target) keys.push("saved_target");
  if (board.file.seeds > 1) keys.push("several_seeds");
  if (board.caveatKey) keys.push(board.caveatKey);
  return keys.map((key) => translate(key, { ...board.file, total: board.file.total.toFixed(2) })).join(" ");
}

function formatStatus(rows) {
  const [failedName, failedRow] = Object.entries(rows).find(([, row]) => row.errorKey) ?? [];
  if (failedRow) return `${failedName}: ${translate(failedRow.errorKey)}`;
  const penalizedNames = Object.keys(rows).filter((name) => rows[name].gate < 1);
  if (!penalizedNames.length) return "";
  return translate("gate", { metrics: penalizedNames.join(", "), gate: formatNumber(rows[penalizedNames[0]].gate) });
}

function renderScore() {
  const metrics = Object.fromEntries(Object.entries(board.metrics).map(([name, metric]) => {
    const values = Object.fromEntries(INPUT_FIELDS.map((key) => [key, parseValue(getField(name, key).value)]));
    return [name, { ...metric, ...values, isEdited: INPUT_FIELDS.some((key) => isEdited(name, key)) }];
  }));
  const { rows, total } = computeScore(metrics, board.gate);
  for (const [name, row] of Object.entries(rows)) {
    getField(name, "steps").textContent = formatSteps(row);
    getField(name, "skill").textContent = row.errorKey ? "–" : row.skill.toFixed(3);
    getField(name, "points").textContent = Number.isNaN(row.points) ? "–" : row.points.toFixed(2);
    const hasInvalidAnchors = ["not_finite", "equal", "order"].includes(row.errorKey);
    for (const key of INPUT_FIELDS) {
      getField(name, key).setAttribute("aria-invalid", row[key] === undefined || (hasInvalidAnchors && key !== "raw"));
      getField(name, key).style.setProperty("--length", getField(name, key).value.length);
    }
  }
  getElement("total").textContent = total === null ? translate("no_total") : translate("total", { total: total.toFixed(2) });
  getElement("total").dataset.value = total ?? "";
  getElement("status").textContent = formatStatus(rows);
  getElement("origin").textContent = formatOrigin();
  renderSkillCurve(Object.values(rows));
  renderPointsBars(rows);
}

function renderSkillCurve(rows) {
  const svg = getElement("curve");
  const maxGaps = 4;
  const scaleX = (gaps) => 34 + (270 * Math.min(gaps, maxGaps)) / maxGaps;
  const scaleY = (skill) => 170 - 150 * skill;
  svg.replaceChildren();
  appendElement(svg, "path", { class: "axis", d: `M${scaleX(0)} ${scaleY(1)}V${scaleY(0)}H${scaleX(maxGaps)}` });
  appendElement(svg, "path", { class: "target", d: `M${scaleX(0)} ${scaleY(0.5)}H${scaleX(1)}V${scaleY(0)}` });
  const curve = Array.from({ length: 81 }, (_, step) => `${scaleX(step / 20)} ${scaleY(1 / (1 + step / 20))}`);
  appendElement(svg, "path", { class: "line", d: `M${curve.join("L")}` });
  for (const skill of [0, 0.5, 1]) appendElement(svg, "text", { x: 26, y: scaleY(skill) + 4, "text-anchor": "end" }, skill);
  const tickLabels = [translate("ceiling"), translate("floor"), "2", "3", "4+"];
  tickLabels.forEach((label, gaps) => appendElement(svg, "text", { x: scaleX(gaps), y: 188, "text-anchor": "middle" }, label));
  const labelPositions = [];
  rows.forEach((row, index) => {
    if (row.errorKey) return;
    const gaps = Math.min(1 / row.skill - 1, maxGaps);
    const [cx, cy] = [scaleX(gaps), scaleY(1 / (1 + gaps))];
    appendElement(svg, "circle", { cx, cy, r: 4 });
    labelPositions.push(findFreePosition({ x: cx + 4, y: cy - 7 }, labelPositions));
    appendElement(svg, "text", labelPositions.at(-1), index + 1);
  });
}

// Move a label up, or right once it reaches the top of the plot, until it overlaps none of `occupiedPositions`.
function findFreePosition({ x, y }, occupiedPositions) {
  const isFree = occupiedPositions.every((other) => Math.max(Math.abs(other.x - x), Math.abs(other.y - y)) >= LABEL_SIZE);
  if (isFree) return { x, y };
  return findFreePosition(y >= 2 * LABEL_SIZE ? { x, y: y - 1 } : { x: x + 1, y }, occupiedPositions);
}

function renderPointsBars(rows) {
  const bars = getElement("bars");
  const maxWeight = Math.max(...Object.values(rows).map((row) => row.weight));
  bars.replaceChildren();
  for (const [name, row] of Object.entries(rows)) {
    appendElement(bars, "span", {}, name);
    const bar = appendElement(bars, "span", { class: "weight-bar", style: `width: ${(100 * row.weight) / maxWeight}%` });
    appendElement(bar, "i", { style: `width: ${row.points / row.weight || 0}%` });
    appendElement(bars, "span", { class: "number" }, `${getField(name, "points").textContent} / ${formatNumber(100 * row.weight)}`);
  }
}

function formatStageResult(text) {
  if (board.isUnknown) return translate("stage_unknown");
  if (board.isTask && board.task === "T2") return translate("stage_needs_board");
  if (!board.intervals.length) return translate(board.task === "T3" ? "stage_t3" : "stage_none");
  const intervals = board.intervals.map((interval) => interval.text).join(", ");
  if (!text) return translate("stage_intervals", { intervals });
  const match = new RegExp(`^${pageData.stagePattern}$`).exec(text);
  if (!match) return translate("stage_unreadable");
  const day = Number(match[1].replace(",", "."));
  const interval = findExcludingInterval(day, board.intervals);
  if (!interval) return translate("stage_outside", { day, intervals });
  return translate("stage_excluded", { day, interval: interval.text, source: translate(interval.source) });
}

function renderStageResult() {
  getElement("stage-result").textContent = formatStageResult(getElement("stage").value.trim());
}

function storeInputValues() {
  const inputs = [...getElement("rows").querySelectorAll("input")];
  updateState({ typed: Object.fromEntries(inputs.map((input) => [input.id, input.value])) }, renderScore);
}

async function loadSavedScore({ target }) {
  const [file] = target.files;
  if (!file) return;
  try {
    if (file.size > pageData.largestFile) throw new RangeError(`file.size must be at most ${pageData.largestFile}, got ${file.size}`);
    updateState({ files: extractScoredFiles(JSON.parse(await file.text())), file: 0, board: SAVED_BOARD_ID, typed: {}, isRefused: false });
  } catch {
    updateState({ isRefused: true });
  }
  target.value = "";  // otherwise, selecting the same file again fires no change event
}

getElement("language").addEventListener("change", ({ target }) => updateState({ language: target.value }));
getElement("board").addEventListener("change", ({ target }) => updateState({ board: target.value, typed: {}, isRefused: false }));
getElement("file").addEventListener("change", ({ target }) => updateState({ file: Number(target.value), typed: {} }));
getElement("stage").addEventListener("input", ({ target }) => updateState({ stage: target.value }, renderStageResult));
getElement("rows").addEventListener("input", storeInputValues);
getElement("reset").addEventListener("click", () => updateState({ typed: {} }));
getElement("load").addEventListener("click", () => getElement("saved").click());
getElement("saved").addEventListener("change", loadSavedScore);
for (const button of document.querySelectorAll("[data-fill]")) {
  button.addEventListener("click", () => {
    for (const name of Object.keys(board.metrics)) getField(name, "raw").value = getField(name, button.dataset.fill).value;
    storeInputValues();
  });
}
renderPage();
