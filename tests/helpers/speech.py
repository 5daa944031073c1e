"""English speech from a Piper voice on the Hub. Its input is phonemes, so each sentence comes with those."""
# ruff: noqa: RUF001 - the phonetic alphabet

import functools
import json

import numpy as np

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 22050
SENTENCES = {
    "The train to the city leaves at seven in the morning.": "ðə tɹˈeɪn tə ðə sˈɪɾi lˈiːvz æt sˈɛvən ɪnðə mˈɔːɹnɪŋ.",
    "Please bring a warm coat, because it may be cold.": "plˈiːz bɹˈɪŋ ɐ wˈɔːɹm kˈoʊt, bɪkˈʌz ɪt mˈeɪ biː kˈoʊld.",
    "My brother works in a small shop near the river.": "maɪ bɹˈʌðɚ wˈɜːks ɪn ɐ smˈɔːl ʃˈɑːp nˌɪɹ ðə ɹˈɪvɚ.",
    "He sells old books and maps of the world.": "hiː sˈɛlz ˈoʊld bˈʊks ænd mˈæps ʌvðə wˈɜːld.",
    "In the evening we will eat dinner together.": "ɪnðɪ ˈiːvnɪŋ wiː wɪl ˈiːt dˈɪnɚ təɡˈɛðɚ.",
    "The children want to see the animals in the park.": "ðə tʃˈɪldɹən wˈɔnt tə sˈiː ðɪ ˈænɪməlz ɪnðə pˈɑːɹk.",
    "Last year the weather was very bad.": "lˈæst jˈɪɹ ðə wˈɛðɚ wʌz vˈɛɹi bˈæd.",
    "We stayed in the house and played games all day.": "wiː stˈeɪd ɪnðə hˈaʊs ænd plˈeɪd ɡˈeɪmz ˈɔːl dˈeɪ.",
    "This time I hope that the sun will shine.": "ðɪs tˈaɪm aɪ hˈoʊp ðætðə sˈʌn wɪl ʃˈaɪn.",
    "Call me when you get to the station.": "kˈɔːl mˌiː wɛn juː ɡˈɛt tə ðə stˈeɪʃən.",
    "I will wait for you under the big clock.": "aɪ wɪl wˈeɪt fɔːɹ juː ˌʌndɚ ðə bˈɪɡ klˈɑːk.",
    "Then we can walk home through the garden.": "ðˈɛn wiː kæn wˈɔːk hˈoʊm θɹuː ðə ɡˈɑːɹdən.",
}


@functools.cache
def _voice():
    import onnxruntime
    from huggingface_hub import hf_hub_download

    model, config = (hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
    with open(config, encoding="utf-8") as file:
        return onnxruntime.InferenceSession(model), json.load(file)["phoneme_id_map"]


@functools.cache
def spoken(sentence):
    """Samples at `RATE`, with a pause after them. The voice adds no noise, so they are always the same."""
    session, numbers = _voice()
    ids = [n for phoneme in f"^{SENTENCES[sentence]}" for n in numbers[phoneme] + numbers["_"]] + numbers["$"]
    given = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1.1, 0])}
    samples = session.run(None, given)[0].ravel()
    return np.pad(samples * 0.8 / np.abs(samples).max(), (0, RATE * 3 // 4))


def talk(count=None):
    """The first sentences, or all of them, which take more than 40 seconds."""
    return np.concatenate([spoken(sentence) for sentence in list(SENTENCES)[:count]])
