"""ONNX's counting of n-grams among token ids."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anychip.models.onnx.registry import Context, op, require


@op("TfIdfVectorizer")
def _tf_idf(
    ids: Tensor, *, context: Context, mode: str, min_gram_length: int, max_gram_length: int, max_skip_count: int,
    ngram_counts: list[int], ngram_indexes: list[int], pool_int64s: list[int], weights: Any = None,
) -> Tensor:  # fmt: skip
    """Every n-gram of the pool is compared with every position."""
    require(mode in ("TF", "IDF", "TFIDF"), f"the mode {mode}")
    length, columns = ids.shape[-1], []
    for size, (start, stop) in enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool_int64s)], strict=True), 1):
        pool = torch.tensor(pool_int64s[start:stop], dtype=torch.int64).reshape(-1, size)
        counts = torch.zeros(*ids.shape[:-1], len(pool), dtype=torch.int64)
        gaps = range(1, max_skip_count + 2 if size > 1 else 2) if min_gram_length <= size <= max_gram_length else ()
        for gap in gaps if len(pool) else ():
            reach = (size - 1) * gap
            padded, hits = functional.pad(ids, (0, reach)), (torch.arange(length) + reach < length).unsqueeze(-1)
            for n in range(size):
                hits = hits & (padded.narrow(-1, n * gap, length).unsqueeze(-1) == pool[:, n])
            counts = counts + hits.sum(-2)
        columns.append(counts)
    found, index = torch.cat(columns, -1), torch.tensor(ngram_indexes)
    totals = found.new_zeros(*ids.shape[:-1], max(ngram_indexes) + 1).scatter_add(-1, index.expand(found.shape), found)
    result = (totals > 0 if mode == "IDF" else totals).to(context.dtype("f32"))
    return result if mode == "TF" or weights is None else result * torch.tensor(weights, dtype=result.dtype)
