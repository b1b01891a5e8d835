// A port of the Python skill and excluded-stage computations. Browser tests assert that the results are equal.
"use strict";

// Return null for an empty field, NaN for an explicit non-finite value, and undefined for unparsable text.
function parseValue(text) {
  const normalized = text.trim().replace("−", "-");
  if (normalized === "") return null;
  if (/^(nan|null|none|[-+]?inf(inity)?)$/i.test(normalized)) return NaN;
  return /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(normalized) ? Number(normalized) : undefined;
}

function computeLoss(value, better) {
  return { higher: -value, lower: value, "nearer-zero": Math.abs(value) }[better];
}

// Return { gap, shortfall, skill }, or { errorKey } with the translation key of the reason why there is no skill.
function computeSkill({ raw, floor, ceiling, better }) {
  if ([raw, floor, ceiling].includes(undefined)) return { errorKey: "not_number" };
  if (floor === null || ceiling === null) return { errorKey: "waiting" };
  if (!Number.isFinite(floor - ceiling)) return { errorKey: "not_finite" };
  const gap = computeLoss(floor, better) - computeLoss(ceiling, better);
  if (Math.abs(gap) < 1e-12) return { errorKey: "equal" };
  if (gap < 0) return { errorKey: "order" };
  if (raw === null) return { errorKey: "waiting" };
  const shortfall = Number.isFinite(raw) ? Math.max(0, computeLoss(raw, better) - computeLoss(ceiling, better)) : Infinity;
  return { gap, shortfall, skill: gap / (gap + shortfall) };
}

// Return { rows, total }; `total` is null until every metric has points. `penalty` is the contract's `scoring.gate`.
// `metric.saved` is the row of a saved score. With several seeds, each saved value is a mean and cannot be derived from
// the other values, so it is recomputed only after one of its inputs is edited.
function computeScore(metrics, penalty) {
  const rows = Object.fromEntries(Object.entries(metrics).map(([name, metric]) => {
    const isSaved = Boolean(metric.saved) && !metric.isEdited;
    return [name, { ...metric, skill: NaN, isSaved, ...(isSaved ? { skill: metric.saved.skill } : computeSkill(metric)) }];
  }));
  for (const [name, row] of Object.entries(rows)) {
    const sourceRow = penalty?.metrics.includes(name) ? rows[penalty.by] : null;
    const isPenaltyRecomputed = sourceRow && !sourceRow.isSaved;
    row.gate = isPenaltyRecomputed ? Math.min(1, 2 * sourceRow.skill) : row.saved?.gate ?? 1;
    row.points = row.isSaved && !isPenaltyRecomputed ? row.saved.points : 100 * row.weight * row.skill * row.gate;
  }
  const total = Object.values(rows).reduce((sum, row) => sum + row.points, 0);
  return { rows, total: Number.isNaN(total) ? null : total };
}

function findExcludingInterval(day, intervals) {
  return intervals.find(({ start, end, includes_start, includes_end }) =>
    (day > start && day < end) || (includes_start && day === start) || (includes_end && day === end));
}
