"""`anychip bench` with `--num-prompts` or `--base-url`: generation under load."""

import argparse
import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import anychip
from anychip.cli import options as shared
from anychip.support.progress import announce, log, printable

if TYPE_CHECKING:
    from anychip.profiling.load.driver import Send
    from anychip.profiling.load.workload import Workload

_MAX_TOKENS = 1 << 28  # of all prompts, which are made before the run
_SERVER_SEQS = 256  # that a warm-up takes a server to run at once
_TIMEOUT = 3600.0
_BUSY = 0.8  # of a core, beyond which a client delays what it times
_ERRORS, _NUMBERS = 10, 5  # that the text lists


def _number(kind: Callable[[str], float], low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text!r}")
        return value

    return number


def add_load(parser: argparse.ArgumentParser) -> None:
    """No option has a default here, so that one that was given can be told."""
    add = parser.add_argument_group("generation under load").add_argument
    positive = {"type": _number(shared.amount, 1, 1 << 24), "metavar": "N"}
    whole = {"type": _number(shared.amount, 0, 1 << 24), "metavar": "N"}
    options: dict[str, dict[str, Any]] = {
        "--num-prompts": {**positive, "help": "send this many requests (default with --base-url: 1000)"},
        "--input-len --random-input-len": {**positive, "help": "a prompt's tokens, after the prefix (default: 1024)"},
        "--output-len --random-output-len": {**positive, "help": "an answer's tokens (default: 128)"},
        "--random-prefix-len": {**whole, "dest": "prefix_len", "help": "tokens that all prompts start with"},
        "--max-concurrency": {**positive, "help": "the limit on requests that are under way"},
        "--num-warmups": {**whole, "help": "requests before the timed ones (default: as many as may run at once)"},
        "--vocab-size": {"type": _number(shared.amount, 2, 1 << 24), "metavar": "N", "help": "prompts have lower ids"},
    }
    for flags, settings in options.items():
        add(*flags.split(), **settings)
    ratio, rate = _number(float, 0, 0.999), _number(float, 1e-6)
    add("--random-range-ratio", dest="range_ratio", type=ratio, metavar="X", help="lengths vary by this share each way")
    add("--request-rate", type=rate, metavar="X", help="requests a second (default: inf, for all at once)")
    add(
        "--burstiness", type=_number(float, 0.05), metavar="X", help="1 for Poisson arrivals (default), less for bursts"
    )
    add("--seed", type=_number(int, 0), metavar="N", help="for the prompts and the arrivals (default: 0)")
    add("--temperature", type=_number(float, 0, 1000), metavar="X", help="for sampling (default: 0, which is greedy)")
    add("--top-p", type=_number(float, 1e-6, 1), metavar="X", help="for nucleus sampling")
    add("--repetition-penalty", type=_number(float, 1e-3, 1000), metavar="X", help="as for `generate`")


def add_server(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a running server, in place of FILE").add_argument
    add("--base-url", metavar="URL", help="a server with OpenAI's API, such as http://127.0.0.1:8000")
    add("--model", nargs="+", metavar="NAME", help="the model, or adapters that take turns (default: the server's)")
    add("--api-key", metavar="KEY", help="the server's key")
    add("--timeout", type=_number(float, 1e-3, 1e6), metavar="S", help="the limit on one request (default: 3600)")


def run(options: argparse.Namespace) -> int:
    from anychip.profiling.load.workload import Workload

    given = {name: value for name, value in vars(options).items() if value is not None}
    workload = Workload(**{name: given[name] for name in asdict(Workload()) if name in given})
    sampling = {"temperature": 0.0}
    sampling |= {name: given[name] for name in ("temperature", "top_p", "repetition_penalty") if name in given}
    if "burstiness" in given and workload.request_rate == math.inf:
        raise anychip.InputError("--burstiness needs a finite --request-rate.")
    if "top_p" in given and not sampling["temperature"]:
        raise anychip.InputError("--top-p needs a --temperature above 0.")
    if workload.num_prompts * workload.longest[0] > _MAX_TOKENS:
        raise anychip.InputError(f"All prompts together may have at most {_MAX_TOKENS} tokens.")
    report = (_offline if options.base_url is None else _online)(options, workload, sampling) | sampling
    print(json.dumps(report) if options.json else "\n".join(map(printable, _lines(report))))
    if report["failed"]:
        raise anychip.AnychipError(f"{report['failed']} of {workload.num_prompts} requests failed.")
    return 0


def _offline(options: argparse.Namespace, workload: "Workload", sampling: dict[str, float]) -> dict[str, Any]:
    from anychip.core.records import replace
    from anychip.profiling.load import offline

    with shared.load_llm(options) as llm:
        offline.check_lengths(llm, workload)
        size = offline.vocab_size(llm)
        if (options.vocab_size or 0) > size:
            raise anychip.InputError(f"--vocab-size is above the model's, which is {size}.")
        workload = replace(workload, vocab_size=min(workload.vocab_size, size))
        report = _measured(options, workload, partial(offline.send, llm, sampling), llm.max_num_seqs)
        return {"device": llm.device, "target": llm.target, **report}


def _online(options: argparse.Namespace, workload: "Workload", sampling: dict[str, float]) -> dict[str, Any]:
    from anychip.profiling.load.online import Client
    from anychip.support import open_files

    client = Client(options.base_url, options.api_key, options.model or (), sampling, options.timeout or _TIMEOUT)
    open_files.raise_limit()
    return {"url": client.url, **_measured(options, workload, client.send, _SERVER_SEQS)}


def _measured(options: argparse.Namespace, workload: "Workload", send: "Send", max_seqs: int) -> dict[str, Any]:
    import asyncio

    return asyncio.run(_measure(options, workload, send, max_seqs))


async def _measure(options: argparse.Namespace, workload: "Workload", send: "Send", max_seqs: int) -> dict[str, Any]:
    from anychip.profiling.load.driver import drive
    from anychip.profiling.load.metrics import summary

    limit, count, requests = options.max_concurrency, options.num_warmups, workload.requests()
    if count is None:
        count = min(len(requests), limit or max_seqs, max_seqs)
    if count:
        with announce("Warming up"):
            results, _ = await drive(workload.warmups(count), send, limit)
        if all(each.error for each in results):
            raise anychip.AnychipError(printable(f"The warm-up failed: {results[0].error}"))
    with announce(f"Sending {len(requests)} requests"):
        before = time.thread_time()
        results, duration = await drive(requests, send, limit)
    if options.base_url and duration > 1 and (busy := (time.thread_time() - before) / duration) > _BUSY:
        log.warning("This client took %.0f%% of a core, so the server may be faster than it shows.", 100 * busy)
    if short := sum(not x.error and x.output_tokens < y.max_tokens for x, y in zip(results, requests, strict=True)):
        log.warning("%d answers ended before their length.", short)
    settings = {name: None if value == math.inf else value for name, value in asdict(workload).items()}
    return settings | {"max_concurrency": limit} | summary(results, duration)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    from anychip.profiling.load.metrics import LATENCIES, STATISTICS

    yield report.get("url") or f"{report['target']} on {report['device']}"
    yield "  {completed} requests in {duration:.2f} s, and {failed} failed".format(**report)
    yield (
        "  {total_input_tokens} input tokens ({total_cached_tokens} cached), {total_output_tokens} output tokens"
    ).format(**report)
    yield (
        "  {request_throughput:.2f} requests/s, {output_throughput:.1f} output tokens/s,"
        " {total_token_throughput:.1f} total tokens/s"
    ).format(**report)
    yield f"  {'ms':22}" + "".join(f"{name:>11}" for name in STATISTICS)
    for name, title in LATENCIES.items():
        if None not in (figures := [report[f"{statistic}_{name}_ms"] for statistic in STATISTICS]):
            yield f"  {title:22}" + "".join(f"{figure:11.2f}" for figure in figures)
    for each in report["errors"][:_ERRORS]:
        numbers = ", ".join(map(str, each["requests"][:_NUMBERS])) + ", ..." * (len(each["requests"]) > _NUMBERS)
        yield f"  {len(each['requests'])} failed ({numbers}): {each['error']}"
    if rest := report["errors"][_ERRORS:]:
        yield f"  {len(rest)} more errors, which --json lists"
