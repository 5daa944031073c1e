"""A made-up byte-level tokenizer of any size, with about the mix of Llama 3's tokens."""

import random
import string
import zlib
from itertools import count

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from anychip.artifact.artifact import TOKENIZER
from anychip.artifact.storage.container import Section
from anychip.core.records import replace

_LETTERS = "eeeeeeettttaaaaoooiiiinnnnssssrrrhhllddccuummfpgwybvkxjqz"
_FOREIGN = ["абвгдеиклмнопрст", "αβγδεικλμνοπρστ", "".join(map(chr, range(0x4E00, 0x5600)))]
_JSON = ['{"', '":', '":"', '",', '","', '"}', '"},', ' "', "},", "],", "true", "false", "null"]


def _texts():
    yield from _JSON
    yield from map(str, range(10, 1000))
    yield from (start + " " * length for start in ("", "\n") for length in range(1, 60))
    draw = random.Random(0)
    for number in count():
        if number % 25 == 0:
            alphabet, length = string.punctuation + '""\n\n', draw.randint(2, 4)
        elif number % 5 == 1:
            alphabet, length = draw.choice(_FOREIGN), draw.randint(1, 5)
        else:
            alphabet, length = _LETTERS, 1 + round(draw.gammavariate(4, 1.2))
        word = "".join(draw.choices(alphabet, k=length))
        yield " " * (draw.random() < 0.5) + (word.capitalize() if draw.random() < 0.25 else word)


def tokenizer(size):
    """It has no merges, so it encodes a text byte by byte. Its last 256 tokens are special."""
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    names, texts = dict.fromkeys(sorted(letters.alphabet())), _texts()
    while len(names) < size - 256:
        names[letters.pre_tokenize_str(next(texts))[0][0]] = None
    made = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    made.pre_tokenizer, made.decoder = letters, decoders.ByteLevel()
    made.add_special_tokens([f"<|special_{number}|>" for number in range(256)])
    return made


def with_tokenizer(artifact, size):
    section = Section.of(zlib.compress(tokenizer(size).to_str().encode(), 1))
    return replace(artifact, sections={**artifact.sections, TOKENIZER: section})
