// Draws the rows on a canvas. A frame's cost follows the pixels, not the number of spans.

const COLORS = {
  forward: "#7fb2f0", backward: "#6fcfb0", update: "#b9a2ec", communication: "#f6bd60",
  waiting: "#fcebcc", data: "#b8c0cc",
};
const CRITICAL = "#d92d20";
const GUTTER = 190;
const AXIS = 38;
const ROW = 26;
const BAR = 19;
const BETWEEN_RANKS = 8;

class Timeline {
  constructor(canvas, model, onSelect) {
    Object.assign(this, { canvas, model, onSelect, pen: canvas.getContext("2d") });
    this.height = AXIS;
    model.rows.forEach((row, index) => {
      row.opensRank = row.rank !== model.rows[index - 1]?.rank;
      row.top = this.height + (row.opensRank ? BETWEEN_RANKS : 0);
      this.height = row.top + ROW;
    });
    canvas.style.height = `${this.height + BETWEEN_RANKS}px`;
    this.measure();
    this.listen();
    this.show(model.typical);
  }

  // Asking the browser for each span would take most of a frame.
  measure() { this.width = Math.max(this.canvas.clientWidth - GUTTER, 1); }
  xOf(time) { return GUTTER + (time - this.start) / this.length * this.width; }
  timeAt(x) { return this.start + (x - GUTTER) / this.width * this.length; }

  move(start, length) {
    const all = this.model.all;
    this.length = length;
    this.start = Math.min(Math.max(start, all.start - length / 2), all.end - length / 2);
    this.redraw();
  }

  show({ start, end }, margin = 0.02) {
    const length = Math.max(end - start, 1000);
    this.move(start - margin * length, (1 + 2 * margin) * length);
  }

  zoom(factor, x = GUTTER + this.width / 2) {
    const longest = 2 * (this.model.all.end - this.model.all.start);
    const length = Math.max(Math.min(this.length / factor, longest), 1000);
    this.move(this.timeAt(x) - (x - GUTTER) / this.width * length, length);
  }

  select(span) {
    this.selected = span;
    this.onSelect(span);
    this.redraw();
  }

  // Selects a span, and brings it into view at a size that can be seen.
  reveal(span) {
    const length = span.end - span.start;
    if (length < this.length / 200) this.show(span, 20);
    else if (span.start < this.start || span.end > this.start + this.length) this.show(span, 1);
    this.select(span);
  }

  spanAt(x, y) {
    const row = this.model.rows.find(({ top }) => top <= y && y < top + ROW);
    if (!row || x < GUTTER) return undefined;
    const next = firstEndingAfter(row.spans, this.timeAt(x));
    const distance = (span) => Math.max(this.xOf(span.start) - x, x - this.xOf(span.end));
    return [row.spans[next], row.spans[next - 1]]
      .filter((span) => span && distance(span) < 3)
      .sort((a, b) => distance(a) - distance(b))[0];
  }

  listen() {
    const on = (type, handle) => this.canvas.addEventListener(type, handle, { passive: false });
    let press;
    on("pointerdown", (event) => {
      press = { x: event.offsetX, start: this.start };
      this.canvas.setPointerCapture(event.pointerId);
    });
    on("pointermove", ({ offsetX: x, offsetY: y }) => {
      this.canvas.title = this.spanAt(x, y)?.subject.name ?? "";
      if (!press || !(press.dragged ||= Math.abs(x - press.x) > 3)) return;
      this.move(press.start - (x - press.x) / this.width * this.length, this.length);
    });
    on("pointerup", (event) => {
      const span = press && !press.dragged && this.spanAt(event.offsetX, event.offsetY);
      if (span) this.select(span);
      press = undefined;
    });
    on("pointercancel", () => { press = undefined; });
    on("dblclick", (event) => this.zoom(3, event.offsetX));
    on("wheel", (event) => {
      if (event.ctrlKey || event.metaKey) {
        this.zoom(Math.exp(-Math.max(-50, Math.min(event.deltaY, 50)) / 100), event.offsetX);
      } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
        this.move(this.start + event.deltaX / this.width * this.length, this.length);
      } else {
        return;  // The page scrolls.
      }
      event.preventDefault();
    });
    const pan = (share) => this.move(this.start + share * this.length, this.length);
    const keys = {
      w: () => this.zoom(1.5), s: () => this.zoom(1 / 1.5), a: () => pan(-0.1), d: () => pan(0.1),
    };
    on("keydown", (event) => keys[event.key]?.());
    window.addEventListener("resize", () => this.redraw());
  }

  redraw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = undefined;
      this.draw();
    });
  }

  // Calls visit(span, left, width) for those in view, but for at most one in each pixel.
  forEachVisible(spans, visit) {
    let index = firstEndingAfter(spans, this.start);
    while (index < spans.length && spans[index].start < this.start + this.length) {
      const span = spans[index];
      const left = Math.max(this.xOf(span.start), GUTTER);
      const right = Math.min(Math.max(this.xOf(span.end), left + 1), GUTTER + this.width);
      visit(span, left, right - left);
      index = firstEndingAfter(spans, this.timeAt(Math.floor(right) + 0.5), index + 1);
    }
  }

  write(text, x, y, color = "#1c2430") {
    this.pen.fillStyle = color;
    this.pen.fillText(text, x, y);
  }

  // In whole pixels, which are sharper and quicker to draw.
  fill(color, left, top, width, height) {
    this.pen.fillStyle = color;
    this.pen.fillRect(Math.round(left), top, Math.max(Math.round(width), 1), height);
  }

  draw() {
    const { canvas, pen, model } = this;
    this.measure();
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    this.drawAxis();
    for (const row of model.rows) {
      this.drawLabels(row);
      pen.globalAlpha = model.searching ? 0.2 : 1;
      this.drawSpans(row, row.spans);
      pen.globalAlpha = 1;
      this.drawSpans(row, row.matches);
      this.forEachVisible(row.path, (leg, left, width) =>
        this.fill(CRITICAL, left, row.top + BAR, width, 3));
    }
    pen.beginPath();
    pen.rect(GUTTER, 0, this.width, this.height);
    pen.clip();
    this.drawCrossings();
    if (this.selected) this.drawSelection(this.selected);
  }

  drawAxis() {
    const rough = this.length / this.width * 110;
    const power = 10 ** Math.floor(Math.log10(rough));
    const tick = power * [1, 2, 5, 10].find((times) => times * power >= rough);
    const digits = Math.max(0, 6 - Math.floor(Math.log10(tick)));
    for (let time = Math.ceil(this.start / tick) * tick; time < this.start + this.length;
      time += tick) {
      this.fill("#eceff3", this.xOf(time), 0, 1, this.height);
      this.write(`${(time / 1e6).toFixed(digits)} ms`, this.xOf(time) + 4, 9, "#566070");
    }
    this.forEachVisible(this.model.steps, (step, left, width) => {
      this.fill(step.step % 2 ? "#e6eaf0" : "#d5dbe4", left, 19, width, 16);
      if (width > 70) this.write(`step ${step.step}`, left + 5, 27);
    });
  }

  drawLabels(row) {
    const middle = row.top + BAR / 2;
    this.write(row.label, 96, middle, "#566070");
    if (!row.opensRank) return;
    this.fill("#d8dde5", 0, row.top - BETWEEN_RANKS / 2 - 1, GUTTER + this.width, 1);
    this.write(`rank ${row.rank.rank}`, 12, middle);
    if (this.model.stages > 1) this.write(`stage ${row.rank.stage}`, 12, middle + 14, "#566070");
  }

  drawSpans(row, spans) {
    this.forEachVisible(spans, (span, left, width) => {
      this.fill(COLORS[span.kind] ?? COLORS.data, left, row.top, width > 3 ? width - 1 : width, BAR);
      if (span.kind === "communication" && span.late > 0) {
        const waited = Math.min(this.xOf(span.start + span.late) - left, width - 1);
        if (waited >= 1) this.fill(COLORS.waiting, left, row.top, waited, BAR);
      }
      if (width < 13) return;
      const name = (span.subject.repeats ? `${span.microBatch}: ` : "") + span.subject.name;
      let label = name.slice(0, width / 4);
      while (label && this.pen.measureText(label).width > width - 6) label = label.slice(0, -1);
      if (label.length < 4 && label !== name) label = span.subject.repeats ? span.microBatch : "";
      this.write(label, left + 3, row.top + BAR / 2 + 1);
    });
  }

  // Where the critical path goes from row to row, unless that would cover the picture.
  drawCrossings() {
    const path = this.model.path;
    const first = firstEndingAfter(path, this.start);
    const last = Math.min(firstEndingAfter(path, this.start + this.length), path.length - 1);
    const crossings = [];
    for (let index = first; index < last && crossings.length < this.width / 10; ++index) {
      if (path[index].row !== path[index + 1].row) crossings.push([path[index], path[index + 1]]);
    }
    if (crossings.length >= this.width / 10) return;
    for (const [from, to] of crossings) {
      this.fill(CRITICAL, this.xOf(to.start), from.row.top + BAR + 1, 1, to.row.top - from.row.top);
    }
  }

  // With a line from the firing whose message let it fire.
  drawSelection(span) {
    const pen = this.pen;
    const within = (time) => Math.max(-1e4, Math.min(this.xOf(time), 1e5));
    const left = within(span.start);
    pen.strokeStyle = "#1c2430";
    pen.lineWidth = 1.5;
    pen.strokeRect(left, span.row.top, Math.max(within(span.end) - left, 1), BAR);
    if (!span.sender) return;
    pen.beginPath();
    pen.moveTo(within(span.sender.end), span.sender.row.top + BAR / 2);
    pen.lineTo(left, span.row.top + BAR / 2);
    pen.stroke();
  }
}
