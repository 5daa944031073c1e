"""The STS Benchmark's sentences as embeddings: by `Pipeline`, by sentence-transformers, and by the server.

Each of the server's clients sends one sentence at a time, and runs on this machine. They write HTTP by hand, since a
client library would take as much of the processor as the server does.
"""

import argparse
import asyncio
import base64
import csv
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import calls, harness
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

CLIENTS = 64
PACE = harness.Pace(5, 0, pause=0.1)


def sentences(options: argparse.Namespace) -> list[str]:
    if not options.stsb:
        raise ValueError("Give --stsb the STS Benchmark's test set, as a CSV file of two sentences and a score.")
    with open(options.stsb, newline="", encoding="utf-8-sig") as file:
        return [text for row in csv.reader(file) for text in row[:2]]


class Clients:
    """A call embeds all the texts. Like OpenAI's library, it asks for base64."""

    def __init__(self, port: int):
        self._port = port

    def __call__(self, texts: list[str]) -> np.ndarray:
        vectors, waiting = [b""] * len(texts), enumerate(texts)

        async def load() -> None:
            await asyncio.gather(*(self._work(waiting, vectors) for _ in range(CLIENTS)))

        asyncio.run(load())
        return np.frombuffer(b"".join(vectors), "<f4").reshape(len(texts), -1)

    async def _work(self, waiting: Iterator[tuple[int, str]], vectors: list[bytes]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        for number, text in waiting:
            body = json.dumps({"input": text, "encoding_format": "base64"}).encode()
            writer.write(b"POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
            length = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
            answer = json.loads(await reader.readexactly(int(length)))
            vectors[number] = base64.b64decode(answer["data"][0]["embedding"])
        writer.close()
        await writer.wait_closed()


def serve(run: Run, path: Path) -> Clients:
    command = [sys.executable, "-P", "-m", "anychip", "serve", path, "--port", "0", "--device", run.options.device]
    command += ["--threads", str(run.options.threads)]
    server = subprocess.Popen(command, env=run.checkouts[OURS].environment, stderr=subprocess.PIPE, text=True)
    run.callback(lambda: (server.terminate(), sys.stderr.write(server.communicate()[1])))
    line = next(line for line in server.stderr if line.startswith("Serving on"))
    return Clients(int(re.search(r":(\d+)/v1", line)[1]))


def measure(case: str, run: Run) -> Rows:
    import torch
    from sentence_transformers import SentenceTransformer

    options, texts = run.options, sentences(run.options)
    torch.set_num_threads(options.threads)
    theirs = SentenceTransformer(options.model or calls.MINILM, device=options.device)
    encode = partial(theirs.encode, normalize_embeddings=True)
    workers = run.start("embeddings", calls.embedder, options.device, options.threads)
    clients, expected = serve(run, run.paths["embeddings"][OURS]), encode(texts)
    for name, embed in ({who: worker.call for who, worker in workers.items()} | {"server": clients}).items():
        harness.checked_error(name, embed(texts), expected, 1e-4)
    contenders = {who: worker.timed(texts) for who, worker in workers.items()} | {
        "server": harness.timed(clients, texts)
    }
    peers = {f"peer {size}": harness.timed(encode, texts, batch_size=size) for size in (32, 128) if options.peers}
    ms = run.race(case, contenders | peers, PACE)
    row = {"served": ms[OURS] / ms["server"]} | ({"ratio": min(ms[name] for name in peers) / ms[OURS]} if peers else {})
    return {f"{len(texts):,} sentences": row}


def files(case: str, options: argparse.Namespace) -> dict[str, File]:
    return {"embeddings": File(partial(calls.compiled, options.model or calls.MINILM, targets=options.targets))}


BENCHMARK = Benchmark(
    ["stsb"],
    measure,
    "all-MiniLM-L6-v2",
    {"sentence-transformers' time over `Pipeline`'s": "{ratio:.2f}", "The server's share of that rate": "{served:.0%}"},
    files,
    packages=("sentence-transformers", "torch"),
)
