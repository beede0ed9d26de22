// The score over time. It draws one column a pixel, so hours cost no more than seconds to paint.

class Timeline {
  static AXIS = 20;
  static LANE = 9;
  static GUTTER = 34;
  static SLACK = 20;
  static TICKS = [0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400];

  constructor(seek) {
    this.box = byId("timeline");
    // A finger may have come to scroll, so it seeks only once it lifts or moves sideways.
    this.box.onpointerdown = (pointer) => {
      this.pressedAt = pointer.clientX;
      if (pointer.pointerType !== "touch") seek(this.timeAt(pointer));
    };
    this.box.onpointermove = (pointer) => {
      const isTouch = pointer.pointerType === "touch";
      if (isTouch && Math.abs(pointer.clientX - this.pressedAt) < Timeline.SLACK) return;
      if (pointer.buttons) seek(this.timeAt(pointer));
      this.showTip(this.timeAt(pointer));
    };
    this.box.onpointerup = (pointer) => pointer.pointerType === "touch" && seek(this.timeAt(pointer));
    this.box.onpointerleave = () => (byId("tip").hidden = true);
    this.box.onwheel = (wheel) => {
      const isSideways = Math.abs(wheel.deltaX) > Math.abs(wheel.deltaY);
      const pageScrolls = document.documentElement.scrollHeight > innerHeight;
      if (pageScrolls && !isSideways && !wheel.ctrlKey) return;
      wheel.preventDefault();
      if (isSideways) this.view(this.from + (wheel.deltaX / this.width) * this.span, this.span);
      else this.zoom(wheel.deltaY > 0 ? 1.3 : 1 / 1.3, this.timeAt(wheel));
    };
    byId("zoom-in").onclick = () => this.zoom(1 / 3, this.now);
    byId("zoom-out").onclick = () => this.zoom(3, this.now);
    new ResizeObserver(() => this.draw()).observe(this.box);
  }

  open(video) {
    Object.assign(this, { video, times: [], scores: [], now: 0 });
    this.view(0, video.seconds);
  }

  fill({ times, scores }) {
    Object.assign(this, { times, scores });
    this.draw();
  }

  view(from, span) {
    const all = this.video.seconds || 1;
    this.span = clamp(span, Math.min(2, all), all);
    this.from = clamp(from, 0, all - this.span);
    this.draw();
  }

  zoom(factor, about) {
    const span = Math.max(this.span * factor, 2);
    this.view(about - ((about - this.from) * span) / this.span, span);
  }

  follow(time) {
    const left = time !== this.now && (time < this.from || time > this.from + this.span);
    this.now = time;
    if (left) this.view(time - this.span / 10, this.span);
    byId("playhead").style.left = `${this.x(time)}px`;
    byId("playhead").hidden = time < this.from;
  }

  x(time) {
    return Timeline.GUTTER + ((time - this.from) / this.span) * (this.width - Timeline.GUTTER);
  }

  timeAt(pointer) {
    const x = pointer.clientX - this.box.getBoundingClientRect().left - Timeline.GUTTER;
    return this.from + clamp(x / (this.width - Timeline.GUTTER), 0, 1) * this.span;
  }

  /** The last point at or before a time. */
  indexAt(time) {
    let [low, high] = [0, this.times.length - 1];
    while (low < high) {
      const middle = (low + high + 1) >> 1;
      if (this.times[middle] <= time + 0.001) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  reading(time) {
    const span = this.video.unscored.find(({ start, end }) => start <= time && time < end);
    const score = this.scores[this.indexAt(time)];
    if (span) return `Not checked: ${span.why}`;
    return score == null ? "" : `Score ${figure(score)}`;
  }

  showTip(time) {
    const tip = Object.assign(byId("tip"), { hidden: false });
    tip.textContent = `${clock(time, 1)} · ${this.reading(time)}`;
    tip.style.left = `${clamp(this.x(time) + 8, 0, this.width - tip.offsetWidth)}px`;
  }

  draw() {
    if (!this.video) return;
    this.width = this.box.clientWidth;
    const height = this.box.clientHeight, floor = height - Timeline.AXIS;
    const pen = surface(byId("chart"), this.width, height);
    const plot = floor - (this.video.labels.length ? Timeline.LANE : 0);
    const y = scoreScale(this.scores, 8, plot - 4);
    const band = (start, end, top, depth) =>
      pen.fillRect(this.x(start), top, Math.max(this.x(end) - this.x(start), 2), depth);

    this.drawAxis(pen, floor);
    pen.fillStyle = colour("label");
    for (const { start, end } of this.video.labels) band(start, end, floor - 6, 5);
    pen.fillStyle = hatching(pen);
    for (const { start, end } of this.video.unscored) band(start, end, 0, plot);
    for (const { event, start, end } of this.video.parts) {
      if (event.kind === "missed") continue;
      // Events that overlap darken each other.
      Object.assign(pen, { fillStyle: colour(isFault(event) ? "fault" : "event"), globalAlpha: 0.13 });
      band(start, end, 0, plot);
      pen.globalAlpha = 1;
      band(start, end, isFault(event) ? 3 : 0, 3);
    }
    this.drawScores(pen, y);
    if (report.threshold != null) {
      Object.assign(pen, { strokeStyle: colour("event"), lineWidth: 1 }).setLineDash([5, 4]);
      pen.stroke(new Path2D(`M0 ${Math.round(y(report.threshold)) + 0.5}h${this.width}`));
    }
    this.drawScale(pen, y, plot);
    this.follow(this.now);
  }

  /** The threshold, then round scores wherever there is room. */
  drawScale(pen, y, bottom) {
    pen.clearRect(0, 0, Timeline.GUTTER, this.box.clientHeight);
    const known = this.scores.filter((score) => score != null);
    const ends = known.length ? [known.reduce((a, b) => Math.max(a, b)), known.reduce((a, b) => Math.min(a, b))] : [];
    const power = 10 ** Math.floor(Math.log10(Math.abs(ends[0]) || 1));
    const round = [0, ...[5, 2, 1, 0.5, 0.2, 0.1, 0.05].map((factor) => Number((factor * power).toPrecision(1)))];
    const marks = report.threshold > 0 ? [report.threshold, ...round] : ends;
    const taken = [];
    Object.assign(pen, { textAlign: "right", textBaseline: "middle" });
    for (const score of marks) {
      const at = y(score);
      if (!(at >= 5 && at <= bottom) || taken.some((other) => Math.abs(other - at) < 18)) continue;
      taken.push(at);
      pen.fillStyle = colour(score === report.threshold ? "event" : "quiet");
      pen.fillText(round.includes(score) ? score : figure(score), Timeline.GUTTER - 5, at, Timeline.GUTTER - 6);
    }
  }

  drawAxis(pen, floor) {
    const step = Timeline.TICKS.find((tick) => (tick / this.span) * this.width > 70) ?? this.span;
    pen.font = `11px ${getComputedStyle(document.body).fontFamily}`;
    for (let tick = Math.ceil(this.from / step); tick * step < this.from + this.span; tick++) {
      const x = Math.round(this.x(tick * step)), words = clock(tick * step, step < 1 ? 1 : 0);
      pen.fillStyle = colour("rule");
      pen.fillRect(x, 0, 1, floor + 4);
      pen.fillStyle = colour("quiet");
      if (x + 4 + pen.measureText(words).width < this.width) pen.fillText(words, x + 4, floor + 14);
    }
    pen.fillStyle = colour("rule");
    pen.fillRect(0, floor, this.width, 1);
  }

  /** Where points share a column, its lowest and highest are kept, so that no peak is lost. */
  drawScores(pen, y) {
    const last = Math.min(this.indexAt(this.from + this.span) + 1, this.times.length - 1);
    let joined = false;
    pen.beginPath();
    for (let index = this.indexAt(this.from); index <= last; ) {
      const x = this.x(this.times[index]);
      let [low, high] = [Infinity, -Infinity];
      for (; index <= last && this.x(this.times[index]) < x + 1; index++) {
        const score = this.scores[index];
        if (score != null) [low, high] = [Math.min(low, score), Math.max(high, score)];
      }
      if (low <= high) {
        pen[joined ? "lineTo" : "moveTo"](x, y(low));
        pen.lineTo(x, y(high));
      }
      joined = low <= high;
    }
    Object.assign(pen, { strokeStyle: colour("score"), lineWidth: 1.6, lineJoin: "round" }).stroke();
  }
}

function hatching(pen) {
  const tile = element("canvas", { width: 6, height: 6 });
  Object.assign(tile.getContext("2d"), { strokeStyle: "#a9b3c2" }).stroke(new Path2D("M0 6L6 0"));
  return pen.createPattern(tile, "repeat");
}

/** From score to height. It turns logarithmic above the threshold, or one peak would flatten the rest. */
function scoreScale(scores, top, bottom) {
  let [low, high] = [Infinity, -Infinity];
  for (const score of [scores, [report.threshold]].flat()) {
    if (score != null) [low, high] = [Math.min(low, score), Math.max(high, score)];
  }
  const eased = (score) => (report.threshold > 0 ? Math.asinh(score / report.threshold) : score);
  const range = eased(high) - eased(low) || 1;
  return (score) => bottom - ((eased(score) - eased(low)) / range) * (bottom - top);
}
