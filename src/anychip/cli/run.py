import argparse

from anychip.cli import options as shared

HELP = "Call a compiled model once."


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("--outputs", metavar="out.npz", help="save the results")


def run(options: argparse.Namespace) -> int:
    import numpy as np

    from anychip.artifact import npz

    model, inputs = shared.load_model(options)
    outputs = model.run(inputs)
    if options.outputs:
        npz.write(options.outputs, outputs)
    for spec, array in zip(model.signature.outputs, outputs.values(), strict=True):
        first = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in np.ravel(array)[:6].tolist()]
        print(f"{spec.name}: {spec.dtype}{list(array.shape)} {' '.join(first)}{' ...' if array.size > 6 else ''}")
    return 0
