"""A transcript's segments as a file of subtitles."""

import html
from collections.abc import Sequence

from anychip.pipelines.transcripts import Span


def srt(segments: Sequence[Span]) -> str:
    """SubRip, which has no way to escape a text."""
    cues = enumerate(_cues(segments, ","), 1)
    return "".join(f"{number}\n{times}\n{text.replace('-->', '->')}\n\n" for number, (times, text) in cues)


def vtt(segments: Sequence[Span]) -> str:
    """WebVTT."""
    return "WEBVTT\n\n" + "".join(f"{times}\n{html.escape(text, False)}\n\n" for times, text in _cues(segments, "."))


def _cues(segments: Sequence[Span], point: str) -> list[tuple[str, str]]:
    """A blank line would end a cue, so its text is one line."""
    return [
        (f"{_time(each.start, point)} --> {_time(each.end, point)}", " ".join(each.text.split()))
        for each in segments
        if each.text.strip()
    ]


def _time(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
