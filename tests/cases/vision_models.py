"""Small random vision-language models as folders, and a check of their greedy tokens against transformers'."""

import json
import sys
from importlib import import_module

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, processors

import anychip
from cases import language_models
from cases.hybrid_models import _DELTA, _EXPERTS, _SHARED
from cases.language_models import MIXED, SIZES

_TEXT = SIZES | {"vocab_size": 352, "max_position_embeddings": 512, "pad_token_id": 1}
_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT = _LAYERS | {"image_size": 32, "patch_size": 4, "initializer_range": 0.15}
_QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
_QWEN |= {"out_hidden_size": 64, "initializer_range": 0.15}
_QWEN3 = _QWEN | {"num_position_embeddings": 25}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
_HALF_AXES = {"rope_parameters": _AXES["rope_parameters"] | {"partial_rotary_factor": 0.5}}
_NAMED = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "video_token": "<video>"}
_NAMED |= {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
_ALIASES = {"context_image_token": "<image>", "start_image_token": "<boi>", "end_image_token": "<eoi>"}
_OTHERS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "[IMG_BREAK]", "[IMG_END]", "<|video|>"]
_OTHERS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_IDS = {"image_token_id": 300}
_MORE_IDS = _IDS | {"video_token_id": 303, "vision_start_token_id": 301, "vision_end_token_id": 302}
_SQUARE = {"size": {"height": 32, "width": 32}}
_BY_AREA = "Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2400}}
_TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
_LLAMA = _TEXT | {"model_type": "llama"}
_DEEP = {"vision_config": _QWEN3 | {"deepstack_visual_indexes": [0, 1]}, **_MORE_IDS}


def _qwen(kind, processor, **config):
    return kind, _MORE_IDS | config, _BY_AREA, (processor, {}), "<boi><image><eoi>"


# The config's class and fields, the same for the image processor and the processor, and what a template writes.
FAMILIES = {
    "gemma3": (
        "Gemma3",
        {"text_config": _TEXT | MIXED | {"head_dim": 16}, "vision_config": _VIT, "mm_tokens_per_image": 16,
         "image_token_index": 300, "tie_word_embeddings": False},
        ("Gemma3", _SQUARE), ("Gemma3", {"image_seq_length": 16}), "<boi>",
    ),
    "gemma4": (
        "Gemma4",
        {"text_config": _TEXT | MIXED | _SHARED | {"head_dim": 16, "global_head_dim": 32,
         "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 352, "use_bidirectional_attention": "vision"},
         "vision_config": _LAYERS | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4,
         "pooling_kernel_size": 3, "position_embedding_size": 256},
         "video_token_id": 303, "audio_token_id": 304, "tie_word_embeddings": False, **_IDS},
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}), ("Gemma4", {}), "<image>",
    ),
    "qwen3-vl": _qwen("Qwen3VL", "Qwen3VL", text_config=_TEXT | _AXES | {"head_dim": 16}, **_DEEP),
    "qwen3.5": _qwen("Qwen3_5", "Qwen3VL", text_config=_TEXT | _DELTA | _HALF_AXES, vision_config=_QWEN3),
    "qwen3-vl-moe": _qwen("Qwen3VLMoe", "Qwen3VL", text_config=_TEXT | _AXES | _EXPERTS | {"head_dim": 16}, **_DEEP),
    "qwen2-vl": _qwen(
        "Qwen2VL", "Qwen2VL", text_config=_TEXT | _AXES,
        vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4},
    ),
    "qwen2.5-vl": _qwen(
        "Qwen2_5_VL", "Qwen2_5_VL", text_config=_TEXT | _AXES,
        vision_config=_QWEN | {"window_size": 24, "fullatt_block_indexes": [1]},
    ),
    "llava": (
        "Llava",
        {"text_config": _LLAMA, "vision_config": _VIT | {"patch_size": 8}, "image_token_index": 300},
        ("CLIP", {"size": {"shortest_edge": 32}, "crop_size": _SQUARE["size"]}),
        ("Llava", {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}),
        "<image>",
    ),
    "smolvlm": (
        "SmolVLM", {"text_config": _LLAMA, "vision_config": _VIT, "scale_factor": 4, "pad_token_id": 1, **_IDS},
        ("Idefics3", _TILES), ("Idefics3", {"image_seq_len": 4}), "<image>",
    ),
    "internvl": (
        "InternVL", {"text_config": _LLAMA, "vision_config": _VIT | {"patch_size": 8}, **_IDS},
        ("GotOcr2", _SQUARE | {"max_patches": 6}), ("InternVL", {"image_seq_length": 4}), "<image>",
    ),
    "paligemma": (
        "PaliGemma",
        {"text_config": _TEXT | {"head_dim": 16}, "vision_config": _VIT | {"patch_size": 8}, "projection_dim": 64,
         "image_token_index": 300, "hidden_size": 64, "tie_word_embeddings": False},
        ("Siglip", _SQUARE | {"image_seq_length": 16}), ("PaliGemma", {}), "<image>",
    ),
    "mistral3": (
        "Mistral3",
        {"text_config": _TEXT | {"head_dim": 16}, "vision_config": _VIT | {"image_size": 48, "head_dim": 16},
         "image_token_index": 300, "tie_word_embeddings": False},
        ("Pixtral", {"size": {"longest_edge": 48}, "patch_size": 4}),
        ("Pixtral", {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"}), "<image>",
    ),
}  # fmt: skip
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


class Family:
    """A model with transformers' processor. It has no parts for video or audio, which would need torchvision."""

    def __init__(self, name, **image_settings):
        kind, config, (image_kind, own), (processor_kind, self._settings), self.marker = FAMILIES[name]
        torch.manual_seed(0)
        config = getattr(hf, f"{kind}Config")(**json.loads(json.dumps(config)))
        self.model = hf.AutoModelForImageTextToText.from_config(config).eval()
        for path, parameter in self.model.named_parameters():
            if path.endswith("A_log"):
                parameter.data -= 4
            elif parameter.ndim > 1 and "language_model" not in path:  # some start as zeros, which would hide an image
                parameter.data.normal_(std=0.15)
        self.model.generation_config = hf.GenerationConfig()
        self._kind = _processor_class(processor_kind)
        parts = dict.fromkeys(self._kind.get_attributes()) | {"tokenizer": _tokenizer()}
        parts["image_processor"] = getattr(hf, f"{image_kind}ImageProcessorPil")(**own | image_settings)
        lenient = type(self._kind.__name__, (self._kind,), {"check_argument_for_proper_class": lambda *_: None})
        self.processor = lenient(**parts, **self._settings, chat_template=_TEMPLATE.replace("IMAGE", self.marker))

    def save(self, folder):
        for part in (self.model, self.processor.tokenizer, self.processor.image_processor):
            part.save_pretrained(folder)
        (folder / "processor_config.json").write_text(
            json.dumps(self._settings | {"processor_class": self._kind.__name__})
        )
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": self.processor.chat_template}))
        return folder

    def inputs(self, prompt):
        if images := prompt["multi_modal_data"]["image"]:
            return self.processor(images=[images], text=[prompt["prompt"]], return_tensors="pt")
        return self.processor.tokenizer([prompt["prompt"]], return_tensors="pt")

    def chat_inputs(self, messages):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return hf.ProcessorMixin.apply_chat_template(self.processor, messages, **options)

    @torch.no_grad()
    def greedy(self, inputs, count):
        given = {name: value for name, value in inputs.items() if name != "labels"}
        vars(self.model.base_model)["rope_deltas"] = None  # which the last call has left
        made = self.model.generate(**given, max_new_tokens=count, do_sample=False, eos_token_id=None)
        return made[0, inputs["input_ids"].shape[1] :].tolist()

    def prompt(self, text, *images):
        return {"prompt": text.replace("@", self.marker), "multi_modal_data": {"image": list(images)}}


def _processor_class(name):
    """Pixtral's imports one function from a module that needs torchvision. The module for Pillow has it too."""
    if name == "Pixtral" and not hf.utils.is_torchvision_available():
        package = "transformers.models.pixtral"
        sys.modules[f"{package}.image_processing_pixtral"] = import_module(f"{package}.image_processing_pil_pixtral")
        import_module(package).PixtralProcessor = import_module(f"{package}.processing_pixtral").PixtralProcessor
        return import_module(package).PixtralProcessor
    return getattr(hf, f"{name}Processor")


def _tokenizer():
    backend = Tokenizer.from_str(language_models.tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens([*_NAMED.values(), *_OTHERS])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    words = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, **words, extra_special_tokens=_NAMED | _ALIASES)


def photo(width, height, seed=0):
    noise = np.random.default_rng([seed, width]).integers(256, size=(9, 7, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR)


def assert_family(family, source, device, count=20, **loading):
    """As `language_models.assert_greedy` has it, and an image of the same size must not reuse another's pages."""
    wide, tall, small, other = photo(90, 41), photo(37, 75), photo(20, 18), photo(90, 41, seed=1)
    long = "Once upon a time the sky was blue: @ and then it was green: @ and @ so what is the difference?"
    prompts = [
        family.prompt(long, wide, tall, small),
        family.prompt(long[:40], wide),
        family.prompt("Is the sky blue, or is it green?"),
        family.prompt("@", tall),
        family.prompt("See @@.", small, other),
        family.prompt(long[:40], other),
    ]
    expected = [family.greedy(family.inputs(prompt), count) for prompt in prompts]
    assert expected[1] != expected[-1], "the image does not matter"
    ids = [family.inputs(prompt)["input_ids"][0].tolist() for prompt in prompts]
    options, length = {"max_tokens": count, "temperature": 0, "ignore_eos": True}, len(ids[0]) + count

    def tokens(llm, given):
        answers = llm.generate(given, **options)
        return [answer.token_ids for answer in answers], [answer.cached_tokens for answer in answers]

    with anychip.LLM(source, device, max_model_len=length, **loading) as llm:
        assert tokens(llm, prompts[:1]) == (expected[:1], [0]), "alone"
        found, cached = tokens(llm, prompts)
        assert found == expected and cached[0] == (len(ids[0]) - 1) // 16 * 16, "with a reused prefix"
        assert cached[-1] <= ids[-1].index(300), "with another image"
        as_ids = {"prompt_token_ids": ids[0], "multi_modal_data": prompts[0]["multi_modal_data"]}
        assert tokens(llm, [as_ids])[0] == expected[:1], "from the processor's tokens"
        room = llm.sequence_bytes + llm.page_bytes
    with anychip.LLM(source, device, max_model_len=length, max_num_batched_tokens=13, **loading) as llm:
        assert tokens(llm, prompts)[0] == expected, "in a mixed batch, in chunks that are smaller than an image"
    with anychip.LLM(source, device, max_model_len=length, kv_cache_bytes=room, **loading) as llm:
        assert tokens(llm, prompts[::-1] * 2)[0] == expected[::-1] * 2, "after preemption"
        assert llm.stats().preemptions and llm.stats().free_pages == llm.stats().pages
