// The events that the reader has ticked as normal, for `pdiff accept`.

class Marks {
  static KEY = `pdiff normal ${location.pathname}`;

  constructor(events) {
    this.events = events.filter(isAnomaly);
    this.read();
    addEventListener("storage", () => (this.read(), this.show())); // The report is open twice.
    byId("clear-marks").onclick = () => this.write([]);
    // A word is kept whole where it fits, or a line might end between an option's hyphens.
    byId("command").append(...report.accept.split(" ").flatMap((word) => [element("span", {}, word), " "]).slice(0, -1));
    byId("copy").hidden = !navigator.clipboard;
    byId("copy").onclick = () => navigator.clipboard.writeText(report.accept);
  }

  /** An earlier report at this address may have had other events. */
  read() {
    let saved = [];
    try {
      saved = localStorage.getItem(Marks.KEY)?.split(" ") ?? [];
    } catch {
      byId("unkept").hidden = false;
    }
    const known = new Set(this.events.map(({ id }) => id));
    this.ids = new Set(saved.filter((id) => known.has(id)));
  }

  write(ids) {
    this.ids = new Set(ids);
    try {
      localStorage.setItem(Marks.KEY, ids.join(" "));
    } catch {
      byId("unkept").hidden = false;
    }
    this.show();
  }

  toggle(event) {
    if (!event || !isAnomaly(event)) return;
    const others = [...this.ids].filter((id) => id !== event.id);
    this.write(this.ids.has(event.id) ? others : [...others, event.id]);
  }

  /** A checkbox that stays in step with the others of its event. */
  tick(event) {
    const box = element("input", { type: "checkbox", value: event.id, checked: this.ids.has(event.id) });
    box.onchange = () => this.toggle(event);
    return element("label", { className: "tick", title: "Mark this event as normal (M)" }, box, "Normal");
  }

  show() {
    for (const box of document.querySelectorAll(".tick input")) box.checked = this.ids.has(box.value);
    byId("marked").hidden = !this.ids.size;
    byId("marked-count").textContent = `${counted(this.ids.size, "event")} marked normal`;
    const link = byId("save-marks"), text = JSON.stringify({ events: [...this.ids] }, null, 2);
    URL.revokeObjectURL(link.href);
    link.href = URL.createObjectURL(new Blob([`${text}\n`], { type: "application/json" }));
  }
}
