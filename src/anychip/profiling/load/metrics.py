"""The figures of a run, under the names that vLLM's results have."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anychip.profiling.load.driver import Result

LATENCIES = {
    "ttft": "time to first token",
    "itl": "inter-token latency",
    "tpot": "time per output token",
    "e2el": "end-to-end latency",
}
STATISTICS: dict[str, Callable[[Any], Any]] = {
    "mean": np.mean,
    "median": np.median,
    "p99": partial(np.percentile, q=99),
}


def summary(results: Sequence[Result], duration: float) -> dict[str, Any]:
    """A failed request counts only in `failed` and `errors`. A latency that no request has is `None`."""
    good, errors = [each for each in results if each.error is None], defaultdict[str, list[int]](list)
    for number, each in enumerate(results):
        if each.error is not None:
            errors[each.error].append(number)
    inputs, outputs = sum(each.input_tokens for each in good), sum(each.output_tokens for each in good)
    report: dict[str, Any] = {
        "duration": duration,
        "completed": len(good),
        "failed": len(results) - len(good),
        "errors": [{"error": error, "requests": numbers} for error, numbers in errors.items()],
        "total_input_tokens": inputs,
        "total_cached_tokens": sum(each.cached_tokens for each in good),
        "total_output_tokens": outputs,
        "request_throughput": len(good) / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
    }
    joined = sum(max(each.output_tokens - len(each.times), 0) for each in good)  # came with the token before
    seconds = {
        "ttft": np.array([each.times[0] - each.arrival for each in good]),
        "itl": np.concatenate([np.zeros(joined), *(np.diff(each.times) for each in good)]),
        "tpot": np.array([(x.times[-1] - x.times[0]) / (x.output_tokens - 1) for x in good if x.output_tokens > 1]),
        "e2el": np.array([each.times[-1] - each.arrival for each in good]),
    }
    for name, values in seconds.items():
        for statistic, of in STATISTICS.items():
            report[f"{statistic}_{name}_ms"] = 1000 * float(of(values)) if len(values) else None
    return report
