"""A file's parts in words, as `compile` and `inspect` both print them."""

from anychip.core.program import Signature


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"


def signature_lines(signature: Signature) -> list[str]:
    optional = {parameter.name for parameter in signature.parameters if not parameter.required}
    lines = [f"input {spec.name}: {spec}{', optional' * (spec.name in optional)}" for spec in signature.inputs]
    lines += [f"output {spec.name}: {spec}" for spec in signature.outputs]
    ranges = [f"{symbol.name} in {symbol.min_size}..{symbol.max_size or ''}" for symbol in signature.symbols]
    return [*lines, f"sizes: {', '.join([*ranges, *signature.conditions])}"] if ranges else lines
