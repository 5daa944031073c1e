"""Recordings as people save them give the samples of a clean one, or an error that names the cause."""

import io

import numpy as np
import pytest
import torch
from helpers.recordings import encoded, tones

import anychip
from anychip.preprocessing import recordings
from anychip.preprocessing.recordings import TooLongError, duration, read_audio

CLEAN = tones(16000)


def error(samples):
    assert samples.dtype == np.float32 and len(CLEAN) <= len(samples) < len(CLEAN) + 500  # aac fills its last frame
    return np.abs(samples[: len(CLEAN)] - CLEAN).mean() / np.abs(CLEAN).mean()


@pytest.mark.parametrize(
    ("kind", "codec", "rate", "channels", "tolerance"),
    [
        ("wav", "pcm_s16le", 16000, 1, 1e-3),
        ("wav", "pcm_s24le", 44100, 2, 1e-3),
        ("wav", "pcm_f32le", 96000, 8, 1e-3),
        ("wav", "pcm_u8", 11025, 1, 0.05),
        ("wav", "pcm_mulaw", 8000, 1, 0.05),
        ("flac", None, 48000, 6, 1e-3),
        ("mp3", None, 44100, 2, 0.1),
        ("ogg", "libopus", 48000, 1, 0.1),
        ("ogg", "vorbis", 44100, 2, 0.1),
        ("ogg", "flac", 22050, 2, 1e-3),
        ("mp4", None, 44100, 1, 0.1),
        ("webm", None, 48000, 2, 0.1),
    ],
)
def test_a_file_gives_the_mean_of_its_channels_at_the_models_rate(kind, codec, rate, channels, tolerance):
    data = encoded(tones(rate)[:, None] * (np.linspace(0.5, 1.5, channels) if channels > 1 else 1), rate, kind, codec)
    assert error(read_audio(data, 16000)) < tolerance and duration(data, 9) == pytest.approx(1, abs=0.06)


def test_a_path_and_an_open_file_are_read_by_their_content(tmp_path):
    (path := tmp_path / "concat:é 100%d.wav").write_bytes(encoded(CLEAN, 16000, "flac"))
    with open(path, "rb") as file:
        assert max(error(read_audio(source, 16000)) for source in (path, str(path), file)) < 1e-3


def test_what_is_too_high_for_the_new_rate_does_not_alias():
    high = np.sin(2 * np.pi * 12000 * np.arange(48000) / 48000).astype(np.float32)
    assert np.abs(read_audio((high, 48000), 16000)[200:-200]).max() < 1e-2


def test_tags_in_latin_1_and_a_header_without_a_length_do_no_harm():
    tagged = encoded(CLEAN, 16000, title="CafXX").replace(b"CafXX", b"Caf\xe9s")
    at = tagged.index(b"data") + 4
    streamed = b"RIFF\xff\xff\xff\xff" + tagged[8:at] + b"\xff\xff\xff\xff" + tagged[at + 4 :]
    assert error(read_audio(tagged, 16000)) < 1e-3 and error(read_audio(streamed, 16000)) < 1e-3


def test_joined_and_cut_mp3_files_are_read():
    first, second = encoded(tones(44100), 44100, "mp3"), encoded(np.stack([tones(22050)] * 2, 1), 22050, "mp3")
    assert len(read_audio(first + second, 16000)) / 16000 == pytest.approx(2, abs=0.15)
    assert len(read_audio(first[: len(first) // 2], 16000)) / 16000 == pytest.approx(0.5, abs=0.1)
    for end in (b"TAG" + bytes(125), bytes(3000), b"LYRICSBEGININD0000210000021LYRICS200TAG" + bytes(125)):
        assert error(read_audio(first + end, 16000)) < 0.1


@pytest.mark.parametrize(
    "given",
    [
        CLEAN.astype(np.float64),
        torch.tensor(CLEAN)[None],
        (np.rint(tones(44100) * 32768).astype(np.int16), 44100),
        {"array": np.stack([tones(8000) / 2, tones(8000) * 1.5], 1), "sampling_rate": 8000, "path": "a.wav"},
        {"raw": np.stack([tones(48000)] * 2), "sampling_rate": 48000.0},
    ],
)
def test_arrays_are_mixed_and_resampled(given):
    assert error(read_audio(given, 16000)) < 1e-3


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (b"", "damaged, or it is none of wav"),
        (b"plain text\n" * 99, "damaged, or it is none of wav"),
        ("absent.wav", "No such file"),
        (".", "directory"),
        ("https://example.invalid/a.wav", "never fetched"),
        (io.StringIO("text"), "as audio"),
        (np.array([np.nan]), "not finite"),
        (np.zeros(9, np.int64), "floats, int16 or int32"),
        (np.zeros((80, 3000)), "one axis"),
        ((CLEAN, 0), "sampling rate"),
        ({"array": CLEAN}, "no sampling_rate"),
        (0.5, "not a float"),
    ],
)
def test_bad_audio_is_refused(given, words):
    with pytest.raises(anychip.InputError, match=words):
        read_audio(given, 16000)


def test_a_file_that_is_damaged_in_the_middle_is_refused():
    data = bytearray(encoded(tones(16000, 9), 16000, "mp3"))
    data[len(data) // 3 : len(data) // 2] = np.random.default_rng(0).bytes(len(data) // 2 - len(data) // 3)
    with pytest.raises(anychip.InputError, match="damaged"):
        read_audio(data, 16000)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    (tmp_path / "other.wav").write_bytes(encoded(CLEAN, 16000))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(anychip.InputError, match="none of wav"):
        read_audio(b"ffconcat version 1.0\nfile other.wav\n", 16000)


def test_the_limit_holds_whatever_the_header_says():
    data = bytearray(encoded(np.zeros(8000 * 60), 8000, "flac"))
    data[22:26] = (8000).to_bytes(4, "big")  # its count of samples
    for read in (lambda: duration(data, 59), lambda: read_audio(data, 16000, 59)):
        with pytest.raises(TooLongError, match="longer than 59 seconds"):
            read()
    assert len(read_audio(data, 16000, 60)) == 16000 * 60


def test_the_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(recordings, "find_spec", lambda _: None)
    assert read_audio(CLEAN, 16000) is not None
    with pytest.raises(anychip.AnychipError, match=r"need av\b.*\[audio\]"):
        read_audio((CLEAN, 8000), 16000)
