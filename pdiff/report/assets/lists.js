// The lists of videos and of events.

/** Rows are made as they are scrolled to, so thousands open as quickly as ten. */
class List {
  static ROWS_AT_A_TIME = 40;

  constructor(box, makeRow) {
    Object.assign(this, { box, makeRow, items: [], rows: [], current: null });
    box.onscroll = () => {
      if (box.scrollTop + 2 * box.clientHeight >= box.scrollHeight) this.extend();
    };
  }

  fill(items, whenEmpty) {
    Object.assign(this, { items, rows: [] });
    this.box.replaceChildren(items.length ? "" : element("p", { className: "empty" }, whenEmpty));
    this.extend();
  }

  extend() {
    for (const item of this.items.slice(this.rows.length, this.rows.length + List.ROWS_AT_A_TIME)) {
      const made = this.box.appendChild(this.makeRow(item)), row = made.querySelector(".row") ?? made;
      row.setAttribute("aria-current", item === this.current);
      this.rows.push(row);
    }
  }

  /** Highlights an item's row, and scrolls the list to it without moving the page. */
  mark(item) {
    this.current = item;
    const { box } = this, place = this.items.indexOf(item);
    while (this.rows.length <= place) this.extend();
    this.rows.forEach((row, other) => row.setAttribute("aria-current", other === place));
    const row = this.rows[place];
    if (!row) return;
    box.scrollTop = clamp(box.scrollTop, row.offsetTop + row.offsetHeight - box.clientHeight, row.offsetTop);
    if (box.contains(document.activeElement)) row.focus({ preventScroll: true });
  }
}

const tag = (text, kind = "") => element("span", { className: `tag ${kind}` }, text);

/** A long name wraps best after its separators. */
const breakable = (name) => name.split(/(?<=[_/])/).flatMap((part) => [part, element("wbr")]);

function words(title, ...lines) {
  return element("span", { className: "words" }, element("b", {}, ...breakable(title)), ...lines);
}

function videoRow(video, onclick) {
  const count = video.events.filter(isAnomaly).length;
  const found = count ? counted(count, "event") : "no events";
  const text = words(video.name, element("small", {}, video.scored ? `${clock(video.seconds)} · ${found}` : "Not checked"));
  if (video.scored && video.unscored.some((span) => !span.routine)) text.append(tag("Partly checked"));
  else if (video.problems.length) text.append(tag(counted(video.problems.length, "problem")));
  if (video.events.some(isFault)) text.append(tag("Camera fault", "fault"));
  return element("button", { className: "row", onclick }, text, sparkline(video.spark));
}

function sparkline(scores) {
  const canvas = element("canvas"), pen = surface(canvas, 56, 28);
  const y = scoreScale(scores, 1, 26), width = 56 / scores.length;
  const [alarm, calm] = [colour("event"), "#b4c0d2"];
  scores.forEach((score, place) => {
    pen.fillStyle = score > (report.threshold ?? Infinity) ? alarm : calm;
    if (score != null) pen.fillRect(place * width, y(score), width + 0.3, 28);
  });
  return canvas;
}

function eventRow(event, onclick, marks) {
  const text = words(when(event), element("span", { className: "description" }, event.title));
  if (report.videos.length > 1) text.append(element("small", {}, ...breakable(event.parts[0].video.name)));
  if (isAnomaly(event)) {
    text.append(element("small", {}, "Peak score ", element("span", { className: "peak" }, figure(event.peak)), ` · ${event.id}`));
  }
  if (isFault(event)) text.append(tag("Camera fault", "fault"));
  if (event.kind === "missed") text.append(tag("Missed", "missed"));
  if (event.labelled != null) text.append(event.labelled ? tag("Labelled anomaly", "labelled") : tag("False alarm"));
  const row = element("button", { className: "row", onclick }, thumbnail(event), text);
  return isAnomaly(event) ? element("div", { className: "markable" }, row, marks.tick(event)) : row;
}

function thumbnail({ picture, shown }) {
  const frame = element("span", { className: "thumbnail" });
  if (picture) frame.append(element("img", { loading: "lazy", alt: "", src: `${report.files}/${picture}` }));
  frame.style.aspectRatio = shown.video.size.join("/");
  return frame;
}

/** The time of day if the recording has one, or else the time into the video. */
function when({ parts, start, end }) {
  const [{ video }] = parts, seconds = end - start;
  const opening = video.began ? timeOfDay(video, start, true) : clock(start, 1);
  if (!seconds) return opening;
  return video.began || parts.length > 1 ? `${opening}, for ${length(seconds)}` : `${opening} to ${clock(end, 1)}`;
}
