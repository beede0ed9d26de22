// Shows a preview. Each of its frames has the picture on top, and two tiles of heat below.

class Player {
  constructor({ moved, pressed, ended }) {
    Object.assign(this, { moved, media: byId("video"), screen: byId("screen"), wanted: 0 });
    const { media } = this;
    media.onloadedmetadata = () => this.seek(this.wanted);
    media.onloadeddata = media.onseeked = byId("heat").onchange = () => this.draw();
    media.onplay = media.onpause = media.onemptied = () => byId("play").classList.toggle("playing", this.isPlaying);
    media.onended = ended;
    media.onerror = () => {
      const words = `The preview can't be played. It needs the folder ${report.files} beside this page, and a browser with H.264.`;
      byId("problems").append(element("li", {}, words));
    };
    byId("play").onclick = this.screen.onclick = pressed;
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
    const { media } = this;
    Object.assign(this, { video, wanted: 0, ignored: null });
    this.screen.width = 0;
    byId("stage").style.setProperty("--shape", video.size[1] ? Math.max(video.size[0] / video.size[1], 1) : 2);
    URL.revokeObjectURL(media.src);
    media.removeAttribute("src");
    media.load();
    if (video.ignored) this.ignored = element("img", { src: `${report.files}/${video.ignored.picture}`, onload: () => this.draw() });
    if (!video.has_preview) return;
    this.loading = seekable(`${report.files}/${video.key}.mp4`).then((address) => {
      if (video === this.video) media.src = address;
    });
  }

  get time() {
    return this.media.readyState ? this.media.currentTime : this.wanted;
  }

  get isPlaying() {
    return !this.media.paused;
  }

  seek(time) {
    this.wanted = clamp(time, 0, this.video.seconds);
    if (this.media.readyState) this.media.currentTime = this.wanted;
    this.moved(this.wanted);
  }

  async toggle() {
    if (this.isPlaying) return this.media.pause();
    await this.loading;
    this.media.play().catch(() => {}); // Choosing another video interrupts it.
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
    if (this.ignored?.naturalWidth) pen.drawImage(this.ignored, 0, 0, screen.width, screen.height);
    for (const { event, track } of this.video.parts.filter((part) => part.track.length && covers(part, this.time))) {
      const [left, top, right, bottom] = boxAt(track, this.time).map((edge, side) => edge * (side % 2 ? screen.height : screen.width));
      Object.assign(pen, { strokeStyle: "#ff4557", lineWidth: 4 }).setLineDash(event === this.chosen ? [] : [8, 8]);
      pen.strokeRect(left, top, right - left, bottom - top);
    }
    this.moved(this.time);
  }
}

/** A track is a list of a time and a box's edges, as shares of the picture. Each box holds until the next. */
function boxAt(track, time) {
  return (track.findLast(([at]) => at <= time + 0.001) ?? track[0]).slice(1);
}

/** A video from a server that can't send ranges, such as Python's, seeks only once it is fetched whole. */
async function seekable(address) {
  if (location.protocol === "file:") return address;
  try {
    const answer = await fetch(address, { headers: { Range: "bytes=0-0" } });
    return answer.status === 200 ? URL.createObjectURL(await answer.blob()) : address;
  } catch {
    return address;
  }
}
