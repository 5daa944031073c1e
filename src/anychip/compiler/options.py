"""The options of `anychip.compile`, as one value that has been checked."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Struct, field

from anychip.compiler.extensions import Extensions
from anychip.core.lora import MAX_RANK
from anychip.core.methods import Example, parse_methods
from anychip.errors import CompileError
from anychip.kernels.tuning_table import TuningTable
from anychip.support import options as bounds
from anychip.targets import parse_targets
from anychip.weights.schemes import Quantization

Shapes = dict[str, list[int | tuple[int, int | None]]]
_DTYPES = {
    **dict.fromkeys(("f32", "fp32", "float32", "float"), "f32"),
    **dict.fromkeys(("f16", "fp16", "float16", "half"), "f16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    "tf32": "tf32",
}


class Options(Struct, frozen=True, kw_only=True):
    """A field for each of `compile`'s parameters. `methods` has `forward`'s example too."""

    methods: dict[str, Example] = field(default_factory=dict)
    targets: tuple[str, ...] = ()
    dtype: str | None = None
    quantize: Quantization | None = None
    calibration: Any = None
    shapes: Shapes | None = None
    trust_remote_code: bool = False
    dump: Path | None = None
    tuning: TuningTable = field(default_factory=TuningTable)
    generate: bool = True
    cache: bool = True
    extensions: Extensions = field(default_factory=Extensions)
    strict: bool = False  # a failure is raised, in place of a fallback
    keep_example: bool = False
    task: str | None = None
    revision: str | None = None
    max_lora_rank: int | None = None

    @staticmethod
    def of(args: Any, kwargs: Any, dynamic_shapes: Any, methods: Any, **given: Any) -> "Options":
        """Check what the user gave. Mistakes are found here, before the export."""
        checked = {name: _READERS.get(name, _as_given)(value) for name, value in given.items() if value is not None}
        options = Options(methods=parse_methods(methods, Example(args, kwargs, dynamic_shapes)), **checked)
        if options.quantize is None and options.calibration is not None:
            raise CompileError("Calibration is for quantizing. Also give a scheme, such as --quantize int4.")
        if options.max_lora_rank and not options.generate:
            raise CompileError("max_lora_rank is for generating. Leave it out, or leave out --no-generate.")
        return options

    @property
    def changes_model(self) -> bool:
        """Whether any option needs the original model, which a file does not have."""
        return any((self.methods, self.shapes, self.dtype, self.quantize, self.task, self.revision, self.max_lora_rank))

    @property
    def stored_dtype(self) -> str | None:
        return "f32" if self.dtype == "tf32" else self.dtype

    def cache_key(self) -> object:
        """Every field as plain values. `None` if the result depends on Python objects, or is not to be cached."""
        given = any(example.is_given for example in self.methods.values())
        if not self.cache or self.dump or self.trust_remote_code or given or self.extensions != Extensions():
            return None
        try:
            return msgspec.to_builtins(self, enc_hook=_plain)
        except TypeError:
            return None


def _plain(value: object) -> object:
    if isinstance(value, TuningTable):
        return value.records
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(type(value))


def _as_given(value: Any) -> Any:
    return value


def _targets(given: Any) -> tuple[str, ...]:
    names = tuple(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else (str(given),)
    parse_targets(names)
    return names


def _dtype(given: Any) -> str:
    if (name := str(given).strip().lower().removeprefix("torch.")) not in _DTYPES:
        raise CompileError(f"There is no dtype {given!r}. Use f32, tf32, f16 or bf16.")
    return _DTYPES[name]


def _shapes(given: Any) -> Shapes:
    try:
        return msgspec.convert(dict(given) if isinstance(given, Mapping) else given, Shapes)
    except msgspec.ValidationError as error:
        raise CompileError(
            f'shapes takes a size or a range for each axis, as in {{"x": [(1, 32), 3]}}: {error}.'
        ) from error


def _folder(given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise CompileError(f"dump takes the path of a folder, not a {type(given).__name__}.")
    return Path(given)


_READERS: dict[str, Any] = {
    "targets": _targets,
    "dtype": _dtype,
    "quantize": Quantization.of,
    "shapes": _shapes,
    "dump": _folder,
    "tuning": lambda given: given if isinstance(given, TuningTable) else TuningTable.read(given),
    "extensions": Extensions.of,
    "max_lora_rank": lambda x: bounds.checked(
        "max_lora_rank", x, Annotated[int, bounds.whole(1, MAX_RANK)], CompileError
    ),
    **{each.name: bool for each in msgspec.structs.fields(Options) if each.type is bool},
}
