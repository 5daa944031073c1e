"""Small random models of speech and of images, each with a folder that has its processor."""

import json

import numpy as np
import torch
import transformers as hf
from helpers.eager_pipelines import EagerModel
from PIL import Image
from tokenizers import pre_tokenizers

import anychip
from anychip import models
from anychip.artifact.manifest import Entry, Manifest
from anychip.compiler.preprocessing import add_preprocessing
from anychip.core.program import Program, Signature, Symbol, TensorSpec, Tree

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
LABELS = {"id2label": dict(enumerate(["cat", "dog", "sky", "sea"]))}
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETA'S"]
LANGUAGES = ["<|en|>", "<|zh|>", "<|de|>", "<|es|>"]


def photo(width=90, height=70, seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height))


def sound(seconds, seed=0):
    """At 16 kHz, with a pitch and a loudness that keep changing."""
    random, count = np.random.default_rng(seed), round(seconds * 16000)
    pitch, loudness = (np.repeat(random.uniform(0.02, 1, count // 800 + 1), 800)[:count] for _ in range(2))
    return (np.sin(np.cumsum(pitch)) * loudness**3 * 0.9).astype(np.float32)


def saved(folder, model, *processors):
    for part in (model.config, *processors):
        part.save_pretrained(folder)
    model.name_or_path = str(folder)
    return model.eval()


def wav2vec2(folder, kind=hf.Wav2Vec2ForCTC):
    """The model, its feature extractor and its tokenizer."""
    torch.manual_seed(0)
    sizes = {"conv_dim": [8] * 3, "conv_kernel": [10, 8, 8], "conv_stride": [5, 8, 8], "num_conv_pos_embeddings": 4}
    config = hf.Wav2Vec2Config(vocab_size=len(LETTERS), num_conv_pos_embedding_groups=1, **sizes, **LAYERS, **LABELS)
    config.initializer_range = 0.5
    (folder / "vocab.json").write_text(json.dumps({letter: n for n, letter in enumerate(LETTERS)}))
    parts = hf.Wav2Vec2FeatureExtractor(), hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    return saved(folder, kind(config), *parts), *parts


def whisper(folder):
    """The model, its feature extractor and its tokenizer. A window has 2 seconds."""
    torch.manual_seed(0)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    special = ["<|endoftext|>", "<|startoftranscript|>", *LANGUAGES, "<|translate|>", "<|transcribe|>"]
    special += ["<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"]
    tokenizer = hf.WhisperTokenizer({token: n for n, token in enumerate(letters + special[:1])}, [])
    tokenizer.add_special_tokens({"additional_special_tokens": special[1:]})
    tokenizer.add_tokens([f"<|{n * 0.02:.2f}|>" for n in range(101)])
    ids = tokenizer.get_vocab()
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 256) | {"decoder_start_token_id": 257}
    sizes = {"d_model": 32, "num_mel_bins": 12, "max_source_positions": 100, "max_target_positions": 24}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(vocab_size=len(ids), init_std=0.4, **tokens, **sizes))
    model.generation_config = hf.GenerationConfig(
        **tokens, max_length=24, begin_suppress_tokens=[256], max_initial_timestamp_index=20, is_multilingual=True,
        suppress_tokens=[*range(94, 256), *range(257, 266)], no_timestamps_token_id=266, prev_sot_token_id=264,
        lang_to_id={name: ids[name] for name in LANGUAGES}, task_to_id={"translate": 262, "transcribe": 263},
    )  # fmt: skip
    parts = hf.WhisperFeatureExtractor(12, chunk_length=2), tokenizer
    return saved(folder, model, model.generation_config, *parts), *parts


def _backbone(*stages):
    return hf.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=list(stages))


def detr(kind=hf.DetrForObjectDetection, **more):
    sizes = {"d_model": 128, "num_queries": 9, "init_std": 0.1, **LABELS, **more}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 8, f"{side}_ffn_dim": 16}
    torch.manual_seed(0)
    return kind(kind.config_class(backbone_config=_backbone("stage1", "stage2", "stage3", "stage4"), **sizes))


def segformer():
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    torch.manual_seed(0)
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(initializer_range=0.5, **sizes, **LABELS))
    model.decode_head.batch_norm = torch.nn.GroupNorm(8, 8)  # so that no class wins everywhere
    return model


def eager(model, top=5):
    """A `Pipeline` with PyTorch in place of compiled code. Each size that is not a photo's channels is dynamic."""
    (subject,) = models.resolve(model)
    with torch.no_grad():
        found = {name: x for name, x in model(**subject.kwargs).items() if torch.is_tensor(x)}

    def specs(tensors):
        return tuple(TensorSpec(name, "f32", ("b", *["n"] * (x.ndim - 1))[: x.ndim]) for name, x in tensors.items())

    signature = Signature((), Tree("tensor", 0), specs(subject.kwargs), specs(found), (Symbol("b"), Symbol("n")))
    entry = Entry("forward", "method", Program("", signature, {}, {}))
    artifact = add_preprocessing(anychip.Artifact(Manifest("model", "0", {"forward": entry}), {}), subject, True)
    return anychip.Pipeline(EagerModel(model, artifact), top)
