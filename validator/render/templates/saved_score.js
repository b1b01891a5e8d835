// Converts the JSON output of `vecheck score` to the explainer's board objects.

function isMetricRow(row) {
  const numbers = [row.raw ?? 0, row.floor, row.ceiling, row.skill, row.points, row.weight, row.gate];
  return numbers.every(Number.isFinite) && ["higher", "lower", "nearer-zero"].includes(row.better);
}

// Return the findings and the notes that qualify the score of `file`, as { isWarning, text }.
function extractMessages(result, file) {
  const findings = (file.findings ?? []).filter(({ severity }) => severity !== "note");
  const undefinedMetrics = Object.entries(file.undefined ?? {}).map(([name, reason]) => `${name} is null, so its skill is 0: ${reason}.`);
  const notes = [...(result.notes ?? []), ...(file.notes ?? []), ...undefinedMetrics];
  return [
    ...findings.map(({ code, message }) => ({ isWarning: true, text: `Warning: ${message} [${code}]` })),
    ...notes.map((text) => ({ isWarning: text.startsWith("Warning"), text })),
  ];
}

// Return the scored files, with only the keys that the page reads. Throw if there are none, or if one is malformed.
function extractScoredFiles(result) {
  const files = result.files.filter((file) => Number.isFinite(file.total));
  const hasValidMetrics = (file) => Object.keys(file.metrics).length && Object.values(file.metrics).every(isMetricRow);
  if (!files.length || !files.every(hasValidMetrics)) throw new TypeError("result.files has no scored file, or has malformed metrics");
  if (result.gate && !Array.isArray(result.gate.metrics)) throw new TypeError("result.gate.metrics must be an array");
  return files.map((file) => ({
    path: file.path,
    contract: file.contract,
    sha256: file.contract_sha256,
    total: file.total,
    metrics: file.metrics,
    seeds: file.seed_totals?.length ?? 1,
    groups: (file.groups ?? []).filter(({ total }) => Number.isFinite(total)).length,
    messages: extractMessages(result, file),
    target: result.target,
    gate: result.gate,  // null if the contract has no penalty; undefined in a score of version 0.2 or older
  }));
}

// Version 0.1 saved no contract hash. Without one, the contract name and the metric weights must match.
function isScoredOn(file, board) {
  const serializeWeights = (metrics) => Object.entries(metrics).map(([name, row]) => `${name} ${row.weight} ${row.better}`).sort().join();
  if (board.isTask) return false;
  if (file.sha256) return file.sha256 === board.sha256;
  return file.contract === board.contract && serializeWeights(file.metrics) === serializeWeights(board.metrics);
}

// Return the first penalty rule of `boards` that is consistent with the saved factors of `file`, if there is one.
function inferPenalty(file, boards) {
  const isConsistent = ({ by, metrics }) => Object.entries(file.metrics).every(([name, row]) => {
    const factor = metrics.includes(name) ? Math.min(1, 2 * file.metrics[by].skill) : 1;
    // With several seeds the saved factor is a mean of capped values, which is at most the capped mean.
    return file.seeds > 1 && metrics.includes(name) ? row.gate <= factor + 1e-6 : Math.abs(row.gate - factor) < 1e-6;
  });
  const isApplicable = ({ by, metrics }) => by in file.metrics && metrics.some((name) => name in file.metrics);
  return boards.map(({ gate }) => gate).find((gate) => gate && isApplicable(gate) && isConsistent(gate));
}

// Return the penalty rule of `file`, and the translation key of a caveat if the rule is not certain.
function resolvePenalty(file, matchingBoard, boards) {
  if (matchingBoard) return { gate: matchingBoard.gate };
  if (file.gate !== undefined) return { gate: file.gate };
  const gate = inferPenalty(file, boards.filter(({ isTask }) => isTask));
  return { gate, caveatKey: gate ? "assumed_penalty" : "unknown_contract" };
}

// The weights and anchors come from `file`. The excluded stages require a matching contract.
function buildSavedBoard(file, boards) {
  const matchingBoards = boards.filter((board) => isScoredOn(file, board));
  const matchingBoard = matchingBoards.find((board) => board.contract === file.contract) ?? matchingBoards[0];
  const metrics = Object.fromEntries(Object.entries(file.metrics).map(([name, row]) => [name, { ...row, saved: row }]));
  return { ...matchingBoard, ...resolvePenalty(file, matchingBoard, boards), isUnknown: !matchingBoard, file, metrics };
}
