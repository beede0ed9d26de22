"""Writing real video files and frame folders for tests, with PyAV and Pillow alone."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

_BITS = 10
_FASTEST = {
    "libx264": {"preset": "veryfast", "crf": "12"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
}


def write_video(
    path,
    frames,
    fps=10,
    *,
    codec="libx264",
    pixel_format="yuv420p",
    options=None,
    times=None,
    rotation=0,
    pixel_aspect=None,
    audio_seconds=0,
    container_options=None,
):
    """Encode uint8 frames, HxW or HxWx3. `times` (seconds) makes the frame rate variable."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    frames, rate = list(frames), Fraction(fps).limit_denominator(1001)
    with av.open(str(path), "w", container_options=container_options or {}) as container:
        stream = container.add_stream(
            codec, rate, options=_FASTEST.get(codec, {}) | (options or {})
        )
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = pixel_format
        stream.cctx.thread_count = 1
        tick = stream.cctx.time_base = 1 / rate if times is None else Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        if pixel_aspect:
            stream.cctx.sample_aspect_ratio = pixel_aspect
        if audio_seconds:
            _add_silence(container, audio_seconds)
        for index, pixels in enumerate(frames):
            rgb = np.dstack([pixels] * 3) if pixels.ndim == 2 else np.ascontiguousarray(pixels)
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            frame.time_base = tick
            frame.pts = index if times is None else round(times[index] / tick)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def remux(source, path, packets=slice(None), shift=0, options=None, metadata=None):
    """Copy some of a video's packets to a new file, with their stamps `shift` seconds later."""
    with (
        av.open(str(source)) as old,
        av.open(str(path), "w", container_options=options or {}) as new,
    ):
        new.metadata.update(metadata or {})
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in [packet for packet in old.demux(video=0) if packet.size][packets]:
            ticks = round(shift / packet.time_base)
            packet.pts += ticks
            packet.dts += ticks
            packet.stream = stream
            new.mux(packet)
    return path


def _add_silence(container, seconds):
    stream = container.add_stream("aac", 8000, layout="mono")
    samples = np.zeros((1, int(8000 * seconds)), np.float32)
    frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux(stream.encode(frame) + stream.encode())


def write_frames(folder, frames, pattern="{:03}.png", first=0):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(frames, first):
        Image.fromarray(pixels).save(folder / pattern.format(number))
    return folder


def numbered_frames(count, width=80, height=48):
    """Grey frames that show their own index as stripes, above noise that gives them bulk."""
    random = np.random.default_rng(0)
    for index in range(count):
        pixels = random.integers(100, 156, (height, width), np.uint8)
        pixels[: height // 2] = 255 * (index >> (np.arange(width) * _BITS // width) & 1)
        yield pixels


def number_shown(pixels):
    """The index that one of `numbered_frames` shows, at any size."""
    height, width = pixels.shape[:2]
    centres = ((np.arange(_BITS) + 0.5) * width / _BITS).astype(int)
    return int((pixels[height // 4, centres, 0] > 127) @ (1 << np.arange(_BITS)))
