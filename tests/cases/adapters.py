"""Random LoRA adapters as peft saves them, and a check of a mixed batch against peft."""

import copy
import queue
import warnings

import numpy as np
import peft
import torch

from anychip.generation import Completion
from cases.language_models import build, greedy

# Between them: ranks of 1, of a block and a bit, and by pattern; both scalings; and modules that only one changes.
SETTINGS = {
    "wide": {"r": 19, "lora_alpha": 11, "use_rslora": True, "alpha_pattern": {r"1\..*": 5}},
    "patterned": {"r": 4, "lora_alpha": 12, "rank_pattern": {r"0\.\w+\.\w*proj": 7}, "layers_to_transform": [0]},
    "narrow": {"r": 1, "lora_alpha": 2},
}
MAX_RANK = 19
PROJECTIONS = ["v_proj", "q_proj", "k_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def saved(model, folder, seed=0, dtype=torch.float32, size=0.05, **settings):
    """peft's model with a new adapter, which is also in `folder`."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # of the layers that are transposed
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings))
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.data = (torch.randn(parameter.shape) * size).to(dtype)
        adapted.save_pretrained(folder)
    return adapted.float().eval()


def made(model, folder, targets):
    """The folder and peft's model for each of `SETTINGS`, with the base model under `None`. The last changes less."""
    models = {None: model}
    for seed, (name, settings) in enumerate(SETTINGS.items()):
        own, dtype = targets[:1] if name == "narrow" else targets, (torch.float32, torch.bfloat16, torch.float16)[seed]
        models[name] = saved(
            model, folder / name, seed, dtype, 0.3 / settings["r"] ** 0.6, target_modules=own, **settings
        )
    return {name: folder / name for name in SETTINGS}, models


def requests():
    """Prompts, each with an adapter. One adapter has several tiles of tokens, and all share a prefix."""
    ids = torch.randint(300, (200,), generator=torch.Generator().manual_seed(0)).tolist()
    names = ["wide", None, "narrow", "patterned", "wide", None, "narrow"]
    prompts = [ids[:41], ids[:41], ids[:41], ids[:20] + ids[50:69], ids[70:71], ids[80:85], ids[90:123]]
    return list(zip(prompts, names, strict=True))


def together(llm, jobs, count, **options):
    """The completions of one batch."""
    posts = [queue.SimpleQueue() for _ in jobs]
    options |= {"max_tokens": count, "temperature": 0, "logprobs": 0}
    llm.submit([(prompt, options | {"lora": name}, post.put) for (prompt, name), post in zip(jobs, posts, strict=True)])

    def pieces(post):
        while isinstance(piece := post.get(), Completion):
            yield piece
            if piece.finish_reason:
                return
        raise piece

    return [Completion.joined(list(pieces(post))) for post in posts]


@torch.no_grad()
def errors(models, jobs, completions):
    """For each job, how far the log-probabilities of its tokens are from those of its model."""
    found = []
    for (prompt, name), completion in zip(jobs, completions, strict=True):
        tokens = completion.token_ids
        logits = models[name](input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(tokens)), tokens].numpy()
        found.append(np.abs(expected - [each.logprob for each in completion.logprobs]).max())
    return np.array(found)


def llama():
    """Its widest layers have several blocks of columns and several splits, with tails that no vector divides."""
    return build("llama", vocab_size=300, intermediate_size=1101, initializer_range=0.08)


def assert_as_peft(llm, models, count=6):
    jobs = requests()
    completions, expected = together(llm, jobs, count), [greedy(models[name], prompt, count) for prompt, name in jobs]
    assert [each.token_ids for each in completions] == expected
    assert len({tuple(tokens) for tokens in expected[:3]}) == 3, "the adapters must matter"
    assert errors(models, jobs, completions).max() < 1e-3
    return completions


def assert_as_near_as_the_base(llm, models):
    """Rounding moves a model with an adapter about as far from peft's as it moves the base, and the adapter further."""
    completions, jobs = together(llm, requests(), 8), requests()
    found, unadapted = (errors(each, jobs, completions) for each in (models, dict.fromkeys(models, models[None])))
    is_base = np.array([name is None for _, name in jobs])
    assert found.max() < 3 * found[is_base].max() < unadapted[~is_base].min(), (found, unadapted)
