"""The tokens that Whisper's decoder starts from, which name the language and the task."""

from collections.abc import Mapping
from typing import Any

from anychip.errors import InputError

OPTIONS = ("language", "task", "return_timestamps")


def is_whisper(settings: Mapping[str, Any]) -> bool:
    return "no_timestamps_token_id" in settings or "lang_to_id" in settings


def opening(settings: Mapping[str, Any], codes: Mapping[str, str]) -> tuple[list[int], tuple[int, ...]]:
    """The tokens, and the languages among which the model is to choose the second, if it is. `codes` are by name."""
    language, task = settings.get("language"), settings.get("task")
    languages, tasks = settings.get("lang_to_id", {}), settings.get("task_to_id", {})
    tokens: list[Any] = [settings["decoder_start_token_id"]]
    if language is None and task is None:
        forced = dict(map(tuple, settings.get("forced_decoder_ids", ())))
        if [*forced] != list(range(1, len(forced) + 1)):
            raise InputError("The model's forced_decoder_ids leave gaps. Give language and task.")
        tokens += forced.values()
    elif not languages or settings.get("is_multilingual") is False:
        raise InputError("This model knows only English, so it takes no language and no task.")
    detects = language is None and bool(languages) and tokens[1:2] in ([], [None])
    if detects:
        tokens[1:2] = [min(languages.values())]
    elif language is not None:
        name = str(language).lower()
        if (token := languages.get(name, languages.get(f"<|{codes.get(name, name)}|>"))) is None:
            raise InputError(f"The model does not know the language {language!r:.60}. Give a code such as 'en'.")
        tokens.append(token)
    if task is not None and task not in tasks:
        raise InputError(f"The task is one of {', '.join(tasks)}, not {task!r:.60}.")
    if task is not None or (language is not None and tasks):
        tokens.append(tasks[task or "transcribe"])
    if (plain := settings.get("no_timestamps_token_id")) == tokens[-1]:
        tokens.pop()
    if not settings.get("return_timestamps"):
        tokens.append(plain)
    return [token for token in tokens if token is not None], tuple(sorted(languages.values())) if detects else ()
