"""A server under many clients, some of which leave midway: its answers, its KV cache's pages and its memory.

The model is in f32, where an answer does not depend on its company.
"""

import argparse
import asyncio
import random
import re
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import anychip
from benchmarks import calls, harness
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

REQUESTS, CLIENTS, LONGEST = 2000, 64, 24  # the last is the tokens in an answer


def prompts(count: int) -> list[str]:
    """Half of them start alike."""
    words, rng = Path(argparse.__file__).read_text().split(), random.Random(0)
    starts = rng.sample(range(600), count)
    return [
        " ".join(words[:25] * (n % 2) + words[start : start + rng.randint(2, 20)]) for n, start in enumerate(starts)
    ]


class Clients:
    """Each call sends all the requests once."""

    def __init__(self, url: str, expected: dict[str, str]):
        self._url, self._expected = url, expected

    def __call__(self) -> None:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of /v1/completions
            asyncio.run(self.load())

    async def load(self) -> None:
        import openai

        self._numbers, self.right, self.cancelled, self.megabytes = iter(range(REQUESTS)), 0, 0, []
        async with openai.DefaultAsyncHttpxClient(trust_env=False) as self._http:
            options = {"api_key": "none", "max_retries": 0, "http_client": self._http}
            self._client = openai.AsyncOpenAI(base_url=self._url, **options)
            await asyncio.gather(*(self.work() for _ in range(CLIENTS)))
            for _ in range(100):  # the server may not have seen the last client leave
                if (found := await self.metrics())["kv_cache_free_pages"] == found["kv_cache_pages"]:
                    return
                await asyncio.sleep(0.01)
        raise harness.WrongResultError(f"Some pages of the KV cache did not come back: {found}")

    async def metrics(self) -> dict[str, float]:
        text = (await self._http.get(self._url.replace("/v1", "/metrics"))).text
        return {name: float(value) for name, value in re.findall(r"^(?:anychip|process)_(\w+) (.*)", text, re.M)}

    async def work(self) -> None:
        for number in self._numbers:
            prompt = random.Random(number).choice(list(self._expected))
            leaves, streams = number % 10 == 3, number % 2 == 1
            options = {"max_tokens": 500 if leaves else LONGEST, "temperature": 0, "extra_body": {"ignore_eos": True}}
            answer = await self._client.completions.create(model="", prompt=prompt, stream=streams, **options)
            if leaves:
                for _ in range(LONGEST // 2):
                    await anext(answer)
                await answer.close()
                self.cancelled += 1
                continue
            text = "".join([chunk.choices[0].text async for chunk in answer]) if streams else answer.choices[0].text
            if text != self._expected[prompt]:
                raise harness.WrongResultError(f"Among others, {prompt!r} gets another answer than alone.")
            self.right += 1
            if (number + 1) % (REQUESTS // 10) == 0:
                self.megabytes.append((await self.metrics())["resident_memory_bytes"] / 1e6)


def answers_alone(path: Path, device: str) -> dict[str, str]:
    with anychip.LLM(path, device, enable_prefix_caching=False) as llm:
        options = {"max_tokens": LONGEST, "temperature": 0, "ignore_eos": True}
        return {prompt: llm.generate(prompt, **options)[0].text for prompt in prompts(50)}


def serve(run: Run, who: str, path: Path) -> Clients:
    expected = (worker := run.worker(who)).run(answers_alone, path, run.options.device)
    worker.close()
    command = [sys.executable, "-P", "-m", "anychip", "serve", path, "--port", "0", "--device", run.options.device]
    server = subprocess.Popen(command, env=run.checkouts[who].environment, stderr=subprocess.PIPE, text=True)
    run.callback(lambda: (server.terminate(), sys.stderr.write(server.communicate()[1])))
    return Clients(next(line for line in server.stderr if line.startswith("Serving on")).split()[-1], expected)


def measure(case: str, run: Run) -> Rows:
    clients = {who: serve(run, who, path) for who, path in run.paths["served"].items()}
    run.race(case, {who: harness.timed(each) for who, each in clients.items()}, harness.Pace(1, 0, warm_up=0))
    most, ours = run.ours("memory", {who: max(each.megabytes) for who, each in clients.items()}), clients[OURS]
    row = {"right": ours.right, "cancelled": ours.cancelled, "least_mb": min(ours.megabytes), "most_mb": most}
    return {f"{REQUESTS:,} requests from {CLIENTS} clients": row}


def files(case: str, options: argparse.Namespace) -> dict[str, File]:
    recipe = partial(calls.compiled, options.model or calls.SMOLLM, targets=options.targets, dtype="f32")
    return {"served": File(recipe)}


BENCHMARK = Benchmark(
    ["completions"],
    measure,
    "Load",
    {
        "Right": "{right:,}",
        "Left midway": "{cancelled:,}",
        "The server's memory": "{least_mb:,.0f} to {most_mb:,.0f} MB",
    },
    files,
)
