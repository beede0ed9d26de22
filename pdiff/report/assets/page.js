// What is chosen, how the page and its address show it, and the keys.

const LEAD_IN = 1.5; // Seconds that play before an event.
const { videos, events } = report;

// An event has a part in each of a recorder's pieces that it runs over, and is shown at its peak.
for (const video of videos) Object.assign(video, { events: [], parts: [] });
for (const event of events) {
  event.shown.video = videos[event.shown.video];
  for (const part of event.parts) {
    Object.assign(part, { event, video: videos[part.video] });
    part.video.parts.push(part);
    part.video.events.push(event);
  }
}
const strength = (event) => (isFault(event) ? Infinity : (event.peak ?? -Infinity));
const ranked = [...events].sort((a, b) => strength(b) - strength(a) || 0);

const chosen = { video: null, event: null, isCued: false, time: 0 };
const timeline = new Timeline(seek);
const player = new Player({ moved: showTime, pressed: playOrPause, ended: playNextPiece });
const marks = new Marks(events);
const videoList = new List(byId("videos"), (video) => videoRow(video, () => pick(video)));
const eventList = new List(byId("events"), (event) => eventRow(event, () => pick(event.shown.video, event), marks));

function openVideo(video) {
  if (video === chosen.video) return;
  chosen.video = video;
  byId("name").textContent = video.name;
  byId("facts").textContent = video.frames ? `${video.size.join("×")} · ${counted(video.frames, "frame")}` : "";
  byId("problems").replaceChildren(...notesOn(video).map((note) => element("li", {}, note)));
  byId("label-key").hidden = !video.labels.length;
  byId("fault-key").hidden = !video.events.some(isFault);
  byId("unscored-key").hidden = !video.unscored.length;
  timeline.open(video);
  player.open(video);
  const script = element("script", { src: `${report.files}/${video.key}.js` });
  script.onload = () => script.remove();
  document.body.append(script);
  videoList.mark(video);
  if (byId("scope").value === "video") listEvents();
}

function notesOn(video) {
  const notes = [...video.problems];
  if (video.seconds && video.unscored.some((span) => !span.routine)) {
    notes.unshift(`${length(notChecked([video]))} of ${length(video.seconds)} was not checked. It is hatched on the timeline.`);
  }
  if (video.ignored) notes.push(`${percent(video.ignored.share)} of the picture is ignored, where it is hatched.`);
  return notes;
}

function notChecked(videos) {
  return sum(videos.flatMap((video) => video.unscored).map((span) => span.end - span.start));
}

/** Shows an event at its peak. Playing then starts from just before it. */
function choose(video, event = null) {
  openVideo(video);
  Object.assign(chosen, { event, isCued: event != null });
  player.seek(event ? event.shown.time + 0.002 : 0);
  highlight(event);
}

/** As `choose`, by the user's hand: on a narrow page the player may be out of sight. */
function pick(video, event = null) {
  choose(video, event);
  const { top, bottom } = byId("stage").getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) byId("viewer").scrollIntoView();
}

function highlight(event) {
  chosen.event = player.chosen = event;
  eventList.mark(event);
  history.replaceState(null, "", address());
  byId("chosen").hidden = !event;
  if (!event) return;
  const details = [when(event), event.reason, event.kind !== "missed" && `id\u00a0${event.id}`].filter(Boolean).join(" · ");
  byId("chosen-words").replaceChildren(element("b", {}, event.title), element("small", {}, details));
  byId("chosen-tick").replaceChildren(isAnomaly(event) ? marks.tick(event) : "");
  for (const kind of ["picture", "clip"]) {
    const file = event[kind], { video, start } = event.parts[0];
    const download = `${video.name} at ${start.toFixed(1)} s.${file?.split(".").pop()}`;
    Object.assign(byId(kind), { hidden: !file, href: `${report.files}/${file}`, download });
  }
}

function address() {
  const { video, event } = chosen;
  const fields = event ? { video: event.parts[0].video.name, event: event.id } : { video: video.name };
  return `#${new URLSearchParams(fields)}`;
}

function openAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const video = videos.find(({ name }) => name === fields.get("video"));
  const named = video?.events.find((event) => event.id === fields.get("event") && event.parts[0].video === video);
  const event = video ? named : (ranked.find(isAnomaly) ?? ranked[0]);
  choose(event?.shown.video ?? video ?? videos[0], event);
}

function seek(time) {
  chosen.isCued = false;
  player.seek(time);
}

function playOrPause() {
  if (chosen.isCued) {
    const [{ video, start }] = chosen.event.parts;
    openVideo(video);
    player.seek(start - LEAD_IN);
    chosen.isCued = false;
  }
  player.toggle();
}

function playNextPiece() {
  const next = videos[chosen.video.next];
  if (!next) return;
  openVideo(next);
  player.toggle();
}

function step(by) {
  const { items } = eventList, place = items.indexOf(chosen.event);
  const event = items[place < 0 ? 0 : place + by];
  if (event) pick(event.shown.video, event);
}

function showTime(time) {
  const { video } = chosen;
  const ofDay = video.began ? ` · ${timeOfDay(video, time)}` : "";
  byId("clock").textContent = `${clock(time, 1)} / ${clock(video.seconds, 1)}${ofDay}`;
  const current = video.parts.filter((part) => covers(part, time));
  const alarms = current.filter((part) => isAnomaly(part.event)).length;
  byId("reading").textContent = timeline.reading(time) + (alarms > 1 ? `, with ${alarms} events at once` : "");
  byId("reading").classList.toggle("alarm", alarms > 0);
  timeline.follow(time);
  if (!chosen.isCued) follow(current.at(-1), time);
  chosen.time = time;
}

/** The highlight moves to the latest event under the playhead, once its own is over or that one begins. */
function follow(latest, time) {
  if (!latest || latest.event === chosen.event) return;
  const own = chosen.video.parts.find((part) => part.event === chosen.event);
  const isOver = !own || time < own.start - LEAD_IN - 0.1 || time > own.end;
  const hasJustBegun = player.isPlaying && chosen.time < latest.start && latest.start > own?.start;
  if (isOver || hasJustBegun) highlight(latest.event);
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
  if (metrics.events) {
    addFigure("Anomalies caught", `${whole(metrics.events.caught)} of ${whole(metrics.events.labelled)}`);
    addFigure("False alarms", whole(metrics.events.false_alarms));
  }
  const figures = {
    micro_auc: ["Micro AUC", "How often an anomalous frame outscores a normal one. Chance is 50%."],
    macro_auc: ["Macro AUC", "The same within each video, averaged."],
    rbdc: ["RBDC", "The share of labelled regions that were found."],
    tbdc: ["TBDC", "The share of labelled objects that were found."],
  };
  for (const [name, [title, meaning]] of Object.entries(figures)) {
    if (name in metrics) addFigure(title, metrics[name] == null ? "–" : percent(metrics[name]), meaning);
  }
  if (metrics.protocol !== "default") document.querySelector("header p").append(` · ${metrics.protocol} protocol`);
}

function addFigure(name, value, title = "") {
  byId("figures").append(element("div", { title }, element("dt", {}, name), element("dd", {}, value)));
}

function showFigures() {
  if (videos.length > 1) addFigure("Videos", whole(videos.length));
  addFigure("Footage", clock(sum(videos.map((video) => video.seconds))));
  const unread = videos.filter((video) => !video.seconds).length;
  addFigure("Not checked", length(notChecked(videos)) + (unread ? ` + ${counted(unread, "video")}` : ""));
  addFigure("Events", report.threshold == null ? "not looked for" : whole(events.filter(isAnomaly).length));
  if (events.some(isFault)) addFigure("Camera faults", whole(events.filter(isFault).length));
  const files = report.passed_over, box = byId("left-out");
  box.hidden = !files.length;
  box.firstChild.textContent = `${counted(files.length, "file")} passed over`;
  box.lastChild.append(...files.map((file) => element("li", {}, file)));
}

const FILTERS = {
  all: () => true,
  missed: (event) => event.kind === "missed",
  false: (event) => event.labelled === false,
  fault: isFault,
};
const matches = (video) => video.name.toLowerCase().includes(byId("search").value.toLowerCase());

function listEvents() {
  const inScope = byId("scope").value === "video" ? chosen.video.events : ranked.filter((event) => matches(event.parts[0].video));
  const reason = report.threshold == null ? "The model has no threshold yet. Run pdiff calibrate." : "No events.";
  eventList.fill(inScope.filter(FILTERS[byId("show").value]), reason);
}

function listAll() {
  videoList.fill(videos.filter(matches), "No video has that name.");
  listEvents();
}

const KEYS = {
  " ": playOrPause,
  n: () => step(1),
  p: () => step(-1),
  m: () => marks.toggle(chosen.event),
  h: () => byId("heat").click(),
  "+": () => byId("zoom-in").click(),
  "=": () => byId("zoom-in").click(),
  "-": () => byId("zoom-out").click(),
  arrowleft: (press) => seek(player.time - (press.shiftKey ? 10 : 1)),
  arrowright: (press) => seek(player.time + (press.shiftKey ? 10 : 1)),
};

document.onkeydown = (press) => {
  const action = KEYS[press.key.toLowerCase()], { target } = press;
  if (!action || press.altKey || press.ctrlKey || press.metaKey || target.matches("#search")) return;
  // A control keeps its own keys. A row that is already chosen has no more use for Space.
  if (press.key === " " && target.matches("input, select, summary, button:not([aria-current=true])")) return;
  if (press.key.startsWith("Arrow") && target.matches("select")) return;
  press.preventDefault();
  action(press);
};
byId("search").oninput = listAll;
byId("scope").onchange = byId("show").onchange = listEvents;
onhashchange = openAddress;

for (const option of [...byId("show").options].slice(1)) {
  const count = events.filter(FILTERS[option.value]).length;
  if (count || (report.is_labelled && option.value !== "fault")) option.append(` (${whole(count)})`);
  else option.remove();
}
byId("show").hidden = byId("show").options.length === 1;
document.querySelector("main").classList.toggle("single", videos.length === 1);
byId("threshold-key").hidden = report.threshold == null;
byId("threshold-key").textContent = `Alarm above ${figure(report.threshold ?? 0)}`;
byId("scope").value = "all"; // A browser may restore the last choice, before any video is open.
showFigures();
marks.show();
listAll();
if (videos.length) openAddress();
