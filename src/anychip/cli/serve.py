import argparse
import json
import logging
import math
import os
import re
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path, PureWindowsPath

import anychip
from anychip.cli import options as shared

HELP = "Serve a language model, an encoder or a speech model, with OpenAI's API."
EXAMPLES = ("serve lm.anychip", "serve minilm.anychip --host 0.0.0.0 --port 8080 --api-key KEY")
_SPARE_CONNECTIONS = 1024  # beyond one for each place in the queue


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_llm(parser)
    add, amount = parser.add_argument, shared.amount
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="the port, or 0 for any free one (default: 8000)")
    add("--api-key", nargs="+", metavar="KEY", help="require one of these keys (default: $ANYCHIP_API_KEY, or none)")
    add(
        "--allowed-origins",
        nargs="+",
        type=_origin,
        default=(),
        metavar="ORIGIN",
        help="let pages from these origins call it, or from any with '*' (default: none)",
    )
    add("--served-model-name", nargs="+", metavar="NAME", help="names for the model (default: its own, and the file's)")
    add(
        "--max-num-queued-reqs",
        type=amount,
        default=1024,
        metavar="N",
        help="the limit on waiting sequences (default: 1024)",
    )
    add(
        "--max-body-bytes",
        type=amount,
        default=1 << 22,
        metavar="N",
        help="the limit on a request's size (default: 4M)",
    )
    add(
        "--max-upload-bytes",
        type=amount,
        default=1 << 27,
        metavar="N",
        help="the limit on a recording's size (default: 128M)",
    )
    add(
        "--max-audio-seconds",
        type=amount,
        default=3 * 3600,
        metavar="S",
        help="the limit on a recording's length (default: 10800)",
    )
    add(
        "--client-timeout",
        type=float,
        default=30,
        metavar="S",
        help="seconds before a stalled client is dropped (default: 30)",
    )
    add("--chat-template", metavar="FILE", help="a Jinja file, in place of the model's own")
    add("--response-template", metavar="FILE", help="a JSON file that says how to read tool calls and reasoning")
    add(
        "--pooling",
        choices=["mean", "cls", "last", "max"],
        help="the pooling for embeddings (default: the model's own, or mean)",
    )
    add(
        "--shutdown-timeout", type=int, metavar="S", help="seconds to finish requests after SIGTERM (default: no limit)"
    )


def run(options: argparse.Namespace) -> int:
    if missing := [
        name
        for name in ("starlette", "pydantic", "uvicorn", "httptools", "prometheus_client")
        if find_spec(name) is None
    ]:
        raise anychip.AnychipError(
            f"Serving needs {', '.join(missing)}. In anychip's folder, run: pip install '.[serve]'"
        )
    from anychip.integrations import server
    from anychip.support.progress import log

    keys = options.api_key or [key for key in [os.environ.get("ANYCHIP_API_KEY")] if key]
    if not all(key.strip() for key in keys):
        raise anychip.InputError("An API key must not be empty.")
    if not 0 < options.client_timeout < math.inf:
        raise anychip.InputError("--client-timeout must be a number of seconds above 0.")
    artifact = anychip.Artifact.open(options.file)
    names = options.served_model_name or _names(artifact.manifest.name, options.file)
    queued, seconds = options.max_num_queued_reqs, options.client_timeout
    uploads = options.max_upload_bytes, options.max_audio_seconds
    settings = server.Settings(names, keys, queued, options.max_body_bytes, seconds, options.allowed_origins, *uploads)
    with server.listen(options.host, options.port) as bound, _load(artifact, options) as model, ExitStack() as stack:
        served: anychip.LLM | server.EncoderHandler | server.TranscriptionHandler
        if isinstance(model, anychip.LLM):
            _check_template(served := model)
        elif artifact.manifest.metadata.ctc:
            served = server.TranscriptionHandler(model)
        else:
            served = stack.enter_context(closing(server.EncoderHandler(model, options.pooling)))
        server.serve(
            server.create_app(served, settings),
            bound,
            max_connections=(model.max_num_seqs if isinstance(model, anychip.LLM) else 1) + queued + _SPARE_CONNECTIONS,
            client_timeout=seconds,
            drain_seconds=options.shutdown_timeout,
            access_log=log.level == logging.DEBUG,
        )
    return 0


def _origin(given: str) -> str:
    """As a browser sends it, which is the only form that would match."""
    if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+/?", origin := given.lower(), re.ASCII):
        raise argparse.ArgumentTypeError(f"{given!r} is not an origin such as http://localhost:3000")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.rstrip("/"))


def _names(model: str, file: str) -> list[str]:
    """Clients are shown the first: a Hugging Face id, or the last part of the path that the model was compiled from."""
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not os.path.exists(model)
    shown = model if is_id else PureWindowsPath(model).name.strip(".")
    return [shown or Path(file).stem, model, file, Path(file).name, Path(file).stem]


def _check_template(llm: "anychip.LLM") -> None:
    try:
        llm.check_chat_template()
    except anychip.InputError as error:
        raise anychip.InputError(f"{error} Give another with --chat-template.") from error


def _load(artifact: "anychip.Artifact", options: argparse.Namespace) -> "anychip.LLM | anychip.Model":
    from anychip.integrations.server import EncoderHandler
    from anychip.preprocessing import read_text

    if EncoderHandler.suits(artifact) or artifact.manifest.metadata.ctc:
        if options.lora_modules or options.speculative:
            flag = "--lora-modules" if options.lora_modules else "--speculative"
            raise anychip.InputError(f"{flag} is for a model that generates, and this one is an encoder.")
        return anychip.load(artifact, options.device, options.weights, options.threads, check=not options.no_check)
    template = options.chat_template and read_text(options.chat_template)
    try:
        reading = json.loads(read_text(options.response_template)) if options.response_template else None
    except ValueError as error:
        raise anychip.InputError(f"{options.response_template} is not JSON: {error}.") from error
    return shared.load_llm(options, chat_template=template, response_template=reading)
