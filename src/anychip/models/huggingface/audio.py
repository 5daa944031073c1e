"""A speech model's feature extractor, as settings that a file can hold."""

from typing import Any

import numpy as np
import transformers

from anychip.models.huggingface import repository
from anychip.preprocessing.audio import LogMel
from anychip.support.progress import log


def log_mel(model: Any) -> LogMel | None:
    """The settings, if they give what the folder's own extractor does. A model without a folder has Whisper's own."""
    folder = (home := repository.of(model)) and home.processor_folder()
    try:
        if folder:
            theirs = transformers.AutoFeatureExtractor.from_pretrained(str(folder), trust_remote_code=False)
        elif isinstance(model.config, transformers.WhisperConfig) and model.config.max_source_positions == 1500:
            theirs = transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
        else:
            return None
        ours = LogMel(theirs.sampling_rate, theirs.n_samples, theirs.n_fft, theirs.hop_length, theirs.feature_size)
        probe = np.sin(np.arange(ours.samples // 3) ** 2 / 1e5).astype(np.float32) / 2
        expected = theirs(probe, sampling_rate=ours.rate, return_tensors="np")["input_features"][0]
        return ours if np.allclose(ours.apply(probe), expected, atol=2e-3) else None
    except Exception:  # each extractor has settings of its own
        log.debug("The feature extractor is not Whisper's", exc_info=True)
        return None
