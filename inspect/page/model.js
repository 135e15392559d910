// Turns the page's data into rows of spans. Times are nanoseconds.

// Calls visit with each record of a flat list of numbers.
function forEachRecord(numbers, visit) {
  for (let at = 0; at < numbers.length; at += visit.length) {
    visit(...numbers.slice(at, at + visit.length));
  }
}

// The first of a row's spans that ends after `time`.
function firstEndingAfter(spans, time, low = 0) {
  let high = spans.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (spans[middle].end > time) high = middle;
    else low = middle + 1;
  }
  return low;
}

function readRank(rank, data) {
  const newRow = (label) => ({ rank, label, spans: [], matches: [], path: [] });
  const streams = data.streams.map((name) => ({ firings: newRow(name), ops: newRow("ops") }));
  const firings = [];
  forEachRecord(rank.firings,
    (start, length, late, index, step, microBatch, unfinished, sender, register, released) => {
      const actor = rank.actors[index];
      const row = streams[actor.stream].firings;
      const firing = {
        start, end: start + length, late, subject: actor, row, step, microBatch, unfinished,
        released,
        kind: actor.stream === 0 ? actor.role :
          actor.stream === 1 || actor.stream === 4 ? "communication" : "data",
        sender: firings[sender], register: rank.registers[register], previous: row.spans.at(-1),
      };
      firing.firing = firing;
      firings.push(firing);
      row.spans.push(firing);
    });
  forEachRecord(rank.ops, (start, length, index, number) => {
    const firing = firings[index];
    const op = firing.subject.ops[number];
    const row = streams[firing.subject.stream].ops;
    const kind = op.collective ? "communication" : firing.kind;
    row.spans.push({ start, end: start + length, subject: op, row, kind, firing });
  });
  // A row of ops would only repeat a stream whose actors are one transfer or load each.
  const rows = streams.flatMap(({ firings, ops }, stream) =>
    stream === 0 || ops.spans.length > firings.spans.length ? [firings, ops] : [firings]);
  return { firings, rows: rows.filter((row) => row.spans.length > 0) };
}

function readModel(data) {
  const ranks = data.ranks.map((rank) => readRank(rank, data));
  const model = { rows: ranks.flatMap((rank) => rank.rows), path: [], stages: data.stages };
  forEachRecord(data.path, (start, length, rank, index) => {
    const firing = ranks[rank].firings[index];
    const leg = { start, end: start + length, row: firing.row };
    firing.critical = true;
    firing.row.path.push(leg);
    model.path.push(leg);
  });

  const widen = (range, span) => {
    range.start = Math.min(range.start, span.start);
    range.end = Math.max(range.end, span.end);
  };
  const steps = new Map();
  model.all = { start: Infinity, end: -Infinity };
  for (const firing of ranks.flatMap((rank) => rank.firings)) {
    widen(model.all, firing);
    if (firing.subject.stream !== 0) continue;
    if (!steps.has(firing.step)) steps.set(firing.step, { ...firing });
    widen(steps.get(firing.step), firing);
  }
  if (model.rows.length === 0) model.all = { start: 0, end: 1e6 };
  model.steps = [...steps.values()].sort((a, b) => a.end - b.end);
  model.typical = steps.get(data.typicalStep) ?? model.all;
  return model;
}

// Marks the spans whose actor or op has `text` in a name, and returns them in order of time.
function search(model, text) {
  const wanted = text.trim().toLowerCase();
  const verdicts = new Map();
  const fits = (subject) => {
    if (!verdicts.has(subject)) {
      const named = [subject.name, subject.kind ?? ""].some((name) =>
        name.toLowerCase().includes(wanted));
      verdicts.set(subject, named || (subject.ops ?? []).some(fits));
    }
    return verdicts.get(subject);
  };
  for (const row of model.rows) {
    row.matches = wanted === "" ? [] : row.spans.filter((span) => fits(span.subject));
  }
  model.searching = wanted !== "";
  return model.rows.flatMap((row) => row.matches).sort((a, b) => a.start - b.start);
}

function formatQuantity(value, units, base = 1000) {
  let unit = 0;
  for (; Math.abs(value) >= base && unit + 1 < units.length; ++unit) value /= base;
  return `${Number(value.toPrecision(3))} ${units[unit]}`;
}

const formatTime = (nanoseconds) => formatQuantity(nanoseconds, ["ns", "us", "ms", "s"]);
