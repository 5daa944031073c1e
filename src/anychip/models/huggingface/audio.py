"""A speech model's feature extractor and its CTC vocabulary, as settings that a file can hold.

Each is kept only if it gives what transformers' own does.
"""

from typing import Any

import numpy as np
import transformers

from anychip.models.huggingface import repository
from anychip.models.huggingface.preprocessing import UnsupportedError, first_sentence
from anychip.preprocessing.audio import LogMel, Waveform
from anychip.preprocessing.ctc import CtcVocabulary


def audio_settings(model: Any) -> dict[str, Any]:
    """The fields of `Metadata` for a model's recordings. Raises `UnsupportedError` if a file cannot hold them."""
    if (theirs := _feature_extractor(model)) is None:
        return {}
    probe = (np.sin(np.arange(160_000) ** 2 / 1e5) / 2 + 0.1).astype(np.float32)
    try:
        ours: LogMel | Waveform
        if model.main_input_name == "input_values":
            ours = Waveform(theirs.sampling_rate, bool(theirs.do_normalize))
        else:
            ours = LogMel(theirs.sampling_rate, theirs.n_samples, theirs.n_fft, theirs.hop_length, theirs.feature_size)
            probe = probe[: ours.samples // 3]
        expected = theirs(probe, sampling_rate=ours.rate, return_tensors="np")[model.main_input_name][0]
        np.testing.assert_allclose(ours.apply(probe), expected, atol=2e-3)
    except Exception as error:  # each extractor has settings of its own
        raise UnsupportedError(f"its {type(theirs).__name__} is neither like Whisper's nor like wav2vec2's") from error
    if isinstance(ours, LogMel):
        return {"audio": ours}
    return {"waveform": ours, "ctc": _vocabulary(model) if type(model).__name__.endswith("ForCTC") else None}


def _feature_extractor(model: Any) -> Any:
    """The folder's, or `None`. A Whisper without a folder has the usual one."""
    if folder := (home := repository.of(model)) and home.processor_folder():
        try:
            return transformers.AutoFeatureExtractor.from_pretrained(str(folder), trust_remote_code=False)
        except Exception as error:
            raise UnsupportedError(
                f"transformers cannot load its feature extractor ({first_sentence(error)})"
            ) from error
    if isinstance(model.config, transformers.WhisperConfig) and model.config.max_source_positions == 1500:
        return transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
    return None


def _vocabulary(model: Any) -> CtcVocabulary:
    if not (folder := (home := repository.of(model)) and home.tokenizer_folder()):
        raise UnsupportedError("its folder has no vocabulary")
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(str(folder), trust_remote_code=False)
        names = theirs.convert_ids_to_tokens(list(range(model.config.vocab_size)))
        special = str(theirs.pad_token), str(theirs.word_delimiter_token)
        ours = CtcVocabulary(
            tuple(names),
            *special,
            int(model.config.inputs_to_logits_ratio),
            bool(theirs.do_lower_case),
            bool(theirs.clean_up_tokenization_spaces),
        )
        random, gaps = np.random.default_rng(0), [n for n, name in enumerate(names) if name in special]
        classes = random.choice([*range(len(names)), *gaps * (len(names) // 4)], 999).repeat(2).tolist()
        np.testing.assert_equal(ours.text(classes), theirs.decode(classes))
    except Exception as error:  # each tokenizer has settings of its own
        raise UnsupportedError("its tokenizer does not decode as wav2vec2's does") from error
    return ours
