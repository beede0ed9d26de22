// The figures and the lists, and what a click on them does.

const ROWS_AT_A_TIME = 40;
const { videos } = report;
for (const video of videos) for (const event of video.events) event.video = video;
const events = videos.flatMap((video) => video.events).sort((a, b) => b.peak - a.peak);
const chosen = { video: null, event: null };
const timeline = new Timeline((time) => player.seek(time));
const player = new Player(showTime);

function showTime(time) {
  const { video } = chosen;
  byId("clock").textContent = `${clock(time, 1)} / ${clock(video.seconds, 1)}`;
  byId("reading").textContent = timeline.reading(time);
  const alarm = video.events.some((event) => event.start <= time && time <= event.end + 0.01);
  byId("reading").classList.toggle("alarm", alarm);
  timeline.follow(time);
}

/** Called by each video's own script. */
function showTimeline(data) {
  if (data.key !== chosen.video.key) return;
  timeline.fill(data);
  showTime(player.time);
}

/** Called by the script that `eval` fills in. */
function showMetrics(metrics) {
  if (!metrics) return;
  const percent = (share) => (share == null ? "–" : `${(100 * share).toFixed(1)}%`);
  if (metrics.events) {
    addFigure("Anomalies caught", `${whole(metrics.events.caught)} of ${whole(metrics.events.labelled)}`);
    addFigure("False alarms", whole(metrics.events.false_alarms));
  }
  const titles = { micro_auc: "Micro AUC", macro_auc: "Macro AUC", rbdc: "RBDC", tbdc: "TBDC" };
  for (const [name, title] of Object.entries(titles)) {
    if (name in metrics) addFigure(title, percent(metrics[name]));
  }
  document.querySelector("header p").append(` · ${metrics.protocol} protocol`);
}

function addFigure(title, value) {
  byId("figures").append(element("div", {}, element("dt", {}, title), element("dd", {}, value)));
}

function choose(video, event = null) {
  const changed = video !== chosen.video;
  Object.assign(chosen, { video, event });
  if (changed) {
    byId("name").textContent = byId("name").title = video.name;
    byId("facts").textContent = video.frames ? `${video.size.join("×")} · ${counted(video.frames, "frame")}` : "";
    byId("problems").replaceChildren(...video.problems.map((problem) => element("li", {}, problem)));
    byId("label-key").hidden = !video.labels.length;
    timeline.open(video);
    player.open(video);
    const script = element("script", { src: `${report.files}/${video.key}.js` });
    script.onload = () => script.remove();
    document.body.append(script);
    if (byId("scope").value === "video") listEvents();
  }
  player.seek(event ? event.peak_time + 0.002 : 0);
  document.querySelectorAll(".row").forEach(markIfChosen);
}

function markIfChosen(row) {
  row.setAttribute("aria-current", row.item === chosen.video || row.item === chosen.event);
  return row;
}

/** Rows are made as they are scrolled to, so thousands open as quickly as ten. */
function fillList(list, items, makeRow, whenEmpty) {
  list.replaceChildren(items.length ? "" : element("p", { className: "empty" }, whenEmpty));
  let shown = 0;
  list.onscroll = () => {
    if (shown && list.scrollTop + 2 * list.clientHeight < list.scrollHeight) return;
    const next = items.slice(shown, (shown += ROWS_AT_A_TIME));
    list.append(...next.map((item) => markIfChosen(Object.assign(makeRow(item), { item }))));
  };
  list.onscroll();
}

function words(title, ...lines) {
  return element("span", { className: "words" }, element("b", { title }, title), ...lines);
}

function videoRow(video) {
  const found = video.events.length ? counted(video.events.length, "event") : "no events";
  const scored = video.spark.some((score) => score != null);
  const text = words(video.name, element("small", {}, scored ? `${clock(video.seconds)} · ${found}` : "Not scored"));
  if (video.problems.length) text.append(element("span", { className: "tag" }, counted(video.problems.length, "problem")));
  return element("button", { className: "row", onclick: () => choose(video) }, text, sparkline(video.spark));
}

function sparkline(scores) {
  const canvas = element("canvas"), pen = surface(canvas, 72, 28);
  const y = scoreScale(scores, 1, 26), width = 72 / scores.length;
  const [alarm, calm] = [colour("event"), "#b4c0d2"];
  scores.forEach((score, place) => {
    pen.fillStyle = score > (report.threshold ?? Infinity) ? alarm : calm;
    if (score != null) pen.fillRect(place * width, y(score), width + 0.3, 28);
  });
  return canvas;
}

function eventRow(event) {
  const { video } = event;
  const peak = element("span", { className: "peak" }, figure(event.peak));
  const text = words(
    video.name,
    element("small", {}, `${clock(event.start, 1)} to ${clock(event.end, 1)}`),
    element("small", {}, "Peak ", peak, event.model ? ` · ${event.model}` : ""),
  );
  if (event.labelled != null) {
    const [className, verdict] = event.labelled ? ["tag labelled", "Labelled anomaly"] : ["tag", "False alarm"];
    text.append(element("span", { className }, verdict));
  }
  return element("button", { className: "row", onclick: () => choose(video, event) }, thumbnail(event), text);
}

function thumbnail({ video, first_frame, box }) {
  const src = `${report.files}/${video.key}-${first_frame}.jpg`;
  const frame = element("span", { className: "thumbnail" }, element("img", { loading: "lazy", alt: "", src }));
  frame.style.aspectRatio = video.size.join("/");
  if (box) {
    const [left, top, right, bottom] = box.map((edge, side) => (100 * edge) / video.size[side % 2]);
    frame.appendChild(element("i")).style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  }
  return frame;
}

const matches = (video) => video.name.toLowerCase().includes(byId("search").value.toLowerCase());

function listEvents() {
  const shown = byId("scope").value === "video" ? chosen.video.events : events.filter((e) => matches(e.video));
  const reason = report.threshold == null ? "The model has no threshold yet. Run pdiff calibrate." : "No events.";
  fillList(byId("events"), shown, eventRow, reason);
}

function listAll() {
  fillList(byId("videos"), videos.filter(matches), videoRow, "No video has that name.");
  listEvents();
}

byId("search").oninput = listAll;
byId("scope").onchange = listEvents;
document.onkeydown = (press) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[press.key];
  if (press.target.matches("input, select") || press.altKey || !(step || press.key === " ")) return;
  press.preventDefault();
  if (step) player.seek(player.time + step * (press.shiftKey ? 10 : 1));
  else player.toggle();
};

addFigure("Videos", whole(videos.length));
addFigure("Footage", clock(videos.reduce((sum, video) => sum + video.seconds, 0)));
addFigure("Events", whole(events.length));
document.querySelector("main").classList.toggle("single", videos.length === 1);
byId("threshold-key").hidden = report.threshold == null;
byId("threshold-key").textContent = `Threshold ${figure(report.threshold ?? 0)}`;
if (videos.length) choose(events[0]?.video ?? videos[0], events[0]);
listAll();
