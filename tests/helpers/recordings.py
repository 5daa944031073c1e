"""Files of sound, as FFmpeg's encoders write them."""

import io

import av
import numpy as np

CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "ogg": "libopus", "mp4": "aac", "webm": "libopus"}


def encoded(samples, rate, kind="wav", codec=None, **metadata):
    """A file's bytes. `samples` are [frames] or [frames, channels]."""
    samples, file = np.asarray(samples, np.float32).reshape(len(samples), -1), io.BytesIO()
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[samples.shape[1]]
    with av.open(file, "w", kind) as container:
        container.metadata.update(metadata)
        stream = container.add_stream(codec or CODECS[kind], rate, {"strict": "experimental"}, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def tones(rate, seconds=1.0):
    """Sound that is the same at any rate, and fades in and out."""
    time = np.arange(round(rate * seconds)) / rate
    waves = sum(np.sin(2 * np.pi * pitch * time) for pitch in (220, 530, 1370)) / 5
    return (waves * np.sin(np.pi * time / seconds) ** 2).astype(np.float32)
