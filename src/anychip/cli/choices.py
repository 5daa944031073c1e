"""What a compile chose for a model, in words."""

from anychip.artifact import Artifact


def describe(artifact: Artifact) -> list[str]:
    lines, signature = [], artifact.main.signature
    if (known := artifact.manifest.metadata.provenance) and known.family:
        commit = f", at the commit {known.commit}" if known.commit else ""
        lines.append(f"task: {known.task or 'none'} ({known.architecture}{commit})")
    lines += [f"input {spec.name}: {spec}" for spec in signature.inputs]
    ranges = [f"{symbol.name} in {symbol.least}..{symbol.most or ''}" for symbol in signature.symbols]
    return [*lines, f"sizes: {', '.join(ranges)}"] if ranges else lines
