// Fills in the page. Text from the trace enters it only as text nodes, through `element`.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const byId = (id) => document.getElementById(id);

function showTable({ title, note, headings, rows }) {
  const FIRST_ROWS = 12;
  const MORE_ROWS = 500;
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell, column) =>
    element(tag, { className: headings[column].startsWith(">") ? "number" : "" }, cell)));
  const table = element("table", { hidden: rows.length === 0 },
    line("th", headings.map((heading) => heading.replace(/^>/, ""))));
  const more = element("button", { onclick: () => extend(MORE_ROWS) });
  let shown = 0;
  const extend = (count) => {
    table.append(...rows.slice(shown, shown += count).map((cells) => line("td", cells)));
    more.hidden = shown >= rows.length;
    more.textContent = `${rows.length - shown} more`;
  };
  extend(FIRST_ROWS);
  return element("section", {}, element("h2", {}, title), element("p", {}, note), table, more);
}

function showDocument({ title, summary, verdict, tables }) {
  document.title = `${title} - Troupe trace`;
  byId("title").append(title);
  byId("summary").append(summary);
  byId("verdict").append(...verdict.map(({ kind, text, advice }) =>
    element("div", { className: kind ? "finding" : "finding healthy" },
      text, element("p", {}, advice))));
  byId("tables").append(...tables.map(showTable));
  for (const [name, color] of Object.entries({ ...COLORS, "critical path": CRITICAL })) {
    byId("legend").append(element("span", {}, element("i", { style: `background: ${color}` }), name));
  }
}

// Pairs of a label and what to show for it.
function* factsOf(span) {
  const { firing, subject } = span;
  const length = span.end - span.start;
  const link = (other) =>
    element("button", { onclick: () => timeline.reveal(other) }, other.subject.name);
  yield ["where", `rank ${firing.row.rank.rank}, ${firing.row.label} stream, step ${firing.step}` +
    (firing.subject.repeats ? `, micro-batch ${firing.microBatch}` : "") +
    (firing.critical ? ", on the critical path" : "")];
  yield ["time", `${formatTime(length)} from ${(span.start / 1e6).toFixed(3)} ms` +
    (span.late > 0 ? `, of which ${formatTime(span.late)} waiting for peers` : "") +
    (firing.unfinished ? ", and unfinished" : "")];
  if (span !== firing) yield ["in", `${subject.kind} of `, link(firing)];
  if (span.sender) {
    const waited = span.previous ? span.sender.end - span.previous.end : 0;
    yield ["let go by", `the ${span.released ? "release" : "arrival"} of '${span.register}' from `,
      link(span.sender), waited > 0 ? `, after a wait of ${formatTime(waited)}` : ""];
  }
  const ops = subject.ops ?? [subject];
  for (const op of ops.filter((op) => op.collective)) {
    yield [op.kind, `${formatQuantity(op.bytes, ["B", "KiB", "MiB", "GiB"], 1024)} with ` +
      `${op.peers.length === 1 ? "rank" : "ranks"} ${op.peers.join(", ")}: ${op.cause}`];
  }
  const flops = ops.reduce((total, op) => total + op.flops, 0);
  if (flops > 0) yield ["work", formatQuantity(flops, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"])];
  if (span === firing && ops.length > 0) {
    yield ["ops", [...new Set(ops.map((op) => op.name))].join(", ")];
  }
}

function showDetails(span) {
  const facts = [...factsOf(span)].flatMap(([label, ...parts]) =>
    [element("dt", {}, label), element("dd", {}, ...parts)]);
  byId("details").replaceChildren(element("h2", {}, span.subject.name), element("dl", {}, ...facts));
}

function connectControls() {
  let matches = [];
  let current = -1;
  byId("search").oninput = (event) => {
    matches = search(model, event.target.value);
    current = -1;
    byId("matches").textContent =
      model.searching ? `${matches.length} ${matches.length === 1 ? "match" : "matches"}` : "";
    timeline.redraw();
  };
  byId("search").onkeydown = (event) => {
    if (event.key !== "Enter" || matches.length === 0) return;
    current = current < 0 ? Math.max(matches.findIndex((span) => span.start >= timeline.start), 0)
      : (current + matches.length + (event.shiftKey ? -1 : 1)) % matches.length;
    byId("matches").textContent = `${current + 1} of ${matches.length}`;
    timeline.reveal(matches[current]);
  };
  byId("zoom-in").onclick = () => timeline.zoom(2);
  byId("zoom-out").onclick = () => timeline.zoom(1 / 2);
  byId("one-step").onclick = () => timeline.show(model.typical);
  byId("all-steps").onclick = () => timeline.show(model.all);
}

const data = JSON.parse(byId("data").textContent);
const model = readModel(data);
showDocument(data.document);
const timeline = new Timeline(byId("timeline"), model, showDetails);
connectControls();
// A failed run's story is at its end.
if (data.document.verdict.some(({ kind }) => kind === "failure")) timeline.show(model.all);
