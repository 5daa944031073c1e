"""Load a server with many clients, some of which leave midway, and check the answers, the pages and the memory.

python scripts/bench/serving.py lm.anychip    # in f32, where an answer does not depend on its company
"""

import argparse
import asyncio
import random
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import openai

import anychip

LONGEST = 24  # tokens in an answer


def prompts(count: int) -> list[str]:
    """Half of them start alike."""
    words, rng = Path(argparse.__file__).read_text().split(), random.Random(0)
    starts = rng.sample(range(600), count)
    return [
        " ".join(words[:25] * (n % 2) + words[start : start + rng.randint(2, 20)]) for n, start in enumerate(starts)
    ]


class Clients:
    def __init__(self, url: str, expected: dict[str, str], total: int):
        self._http, self._url = openai.DefaultAsyncHttpxClient(trust_env=False), url
        self._client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, http_client=self._http)
        self._expected, self._numbers, self._every = expected, iter(range(total)), total // 10
        self.right = self.wrong = self.cancelled = 0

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
            self.right += text == self._expected[prompt]
            self.wrong += text != self._expected[prompt]
            if number % self._every == self._every - 1:
                print(f"after {number + 1}: {(await self.metrics())['resident_memory_bytes'] / 1e6:.0f} MB", flush=True)


async def load(url: str, expected: dict[str, str], total: int, count: int) -> bool:
    clients, start = Clients(url, expected, total), time.perf_counter()
    await asyncio.gather(*(clients.work() for _ in range(count)))
    seconds = time.perf_counter() - start
    await asyncio.sleep(1)
    found = await clients.metrics()
    print(f"{clients.right} right, {clients.wrong} wrong, {clients.cancelled} cancelled, in {seconds:.0f} s")
    print(
        f"{found['generation_tokens_total'] / seconds:.0f} tokens/s, {found['num_preemptions_total']:.0f} preemptions"
    )
    print(f"{found['kv_cache_free_pages']:.0f} of {found['kv_cache_pages']:.0f} pages are free")
    return not clients.wrong and found["kv_cache_free_pages"] == found["kv_cache_pages"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=64)
    options, for_server = parser.parse_known_args()
    with anychip.LLM(options.file, enable_prefix_caching=False) as llm:
        alone = {"max_tokens": LONGEST, "temperature": 0, "ignore_eos": True}
        expected = {prompt: llm.generate(prompt, **alone)[0].text for prompt in prompts(50)}
    command = [sys.executable, "-m", "anychip", "serve", options.file, "--port", "0", *for_server]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving on")).split()[-1]
            return not asyncio.run(load(url, expected, options.requests, options.clients))
        finally:
            server.terminate()
            print(server.stderr.read(), end="")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "deprecated")  # says the client of /v1/completions
    sys.exit(main())
