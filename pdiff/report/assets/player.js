// Shows a preview. Each of its frames has the picture on top, and two tiles of heat below.

class Player {
  constructor(moved) {
    Object.assign(this, { moved, media: byId("video"), screen: byId("screen"), wanted: 0 });
    const { media } = this;
    media.onloadedmetadata = () => this.seek(this.wanted);
    media.onloadeddata = media.onseeked = byId("heat").onchange = () => this.draw();
    media.onplay = media.onpause = media.onemptied = () => {
      byId("play").classList.toggle("playing", !media.paused);
    };
    media.onerror = () => {
      const words = `The preview can't be played. It needs the folder ${report.files} beside this page, and a browser with H.264.`;
      byId("problems").append(element("li", {}, words));
    };
    byId("play").onclick = this.screen.onclick = () => this.toggle();
    byId("speed").onchange = ({ target }) => {
      media.playbackRate = media.defaultPlaybackRate = Number(target.value);
    };
    // A seek can finish before its frame is ready to be drawn.
    const onFrame = () => {
      this.draw();
      media.requestVideoFrameCallback(onFrame);
    };
    media.requestVideoFrameCallback(onFrame);
  }

  open(video) {
    Object.assign(this, { video, wanted: 0 });
    this.screen.width = 0;
    if (video.frames) this.media.src = `${report.files}/${video.key}.mp4`;
    else {
      this.media.removeAttribute("src");
      this.media.load();
    }
  }

  get time() {
    return this.media.readyState ? this.media.currentTime : this.wanted;
  }

  seek(time) {
    this.wanted = clamp(time, 0, this.video.seconds);
    if (this.media.readyState) this.media.currentTime = this.wanted;
    this.moved(this.wanted);
  }

  toggle() {
    if (!this.media.paused) this.media.pause();
    else this.media.play().catch(() => {}); // Choosing another video interrupts it.
  }

  draw() {
    const { media, screen } = this, [across, down] = report.tile;
    if (media.readyState < media.HAVE_CURRENT_DATA) return;
    const [width, height] = [media.videoWidth, media.videoHeight - down];
    const zoom = Math.ceil(1000 / Math.max(width, height));
    if (!screen.width) [screen.width, screen.height] = [width * zoom, height * zoom];
    const pen = screen.getContext("2d");
    // Each part is trimmed, or its neighbour would bleed into its edge.
    const paint = (blend, x, y, w, h) => {
      pen.globalCompositeOperation = blend;
      pen.drawImage(media, x, y, w, h, 0, 0, screen.width, screen.height);
    };
    paint("source-over", 0, 0, width, height - 1);
    if (byId("heat").checked) {
      paint("multiply", 1, height + 1, across - 2, down - 2);
      paint("lighter", across + 1, height + 1, across - 2, down - 2);
    }
    pen.globalCompositeOperation = "source-over";
    // An event's box is where it was at its peak, and holds for that moment alone.
    const peak = this.video.events.find((event) => Math.abs(event.peak_time - this.time) < 0.15);
    if (peak?.box) {
      const [left, top, right, bottom] = peak.box.map((edge) => (edge * screen.width) / this.video.size[0]);
      Object.assign(pen, { strokeStyle: "#ff4557", lineWidth: 3 });
      pen.strokeRect(left, top, right - left, bottom - top);
    }
    this.moved(this.time);
  }
}
