"""The op's kernel for CPUs. This Python runs once, when the model is compiled, and writes vector code."""

from anychip.extend import Declined, Function, at_most, ceil_div, kernel, product, sqrt

ROWS = 16  # for each task


@kernel("vector", supports=["dtype=f32|f16|bf16", "eps"])
def add_rms_norm(site, unit):
    *leading, width = shape = site.inputs["x"].shape
    if not isinstance(width, int) or (site.inputs["residual"].shape, site.inputs["weight"].shape) != (shape, (width,)):
        return Declined("it needs a fixed width, and does not broadcast")

    f = Function(unit, {"rows": product(leading)})
    x, residual, weight = (f.input(name, site.inputs[name].dtype) for name in ("x", "residual", "weight"))
    normed, total = (f.result(result.dtype) for result in site.results)

    with f.task() as (number, _):
        for row in f.range(number * ROWS, at_most((number + 1) * ROWS, f.size("rows"))):
            start, squares = row * width, [f.splat(0.0)]
            for column, mask in f.vectors(width, carry=squares):
                value = x.load(start + column, mask) + residual.load(start + column, mask)
                total.store(start + column, value, mask)
                squares[0] += value * value
            scale = 1 / sqrt(squares[0].sum() / width + site.attributes["eps"])
            for column, mask in f.vectors(width):
                value = x.load(start + column, mask) + residual.load(start + column, mask)
                normed.store(start + column, value * scale * weight.load(column, mask), mask)

    return f.launch("vector.add_rms_norm", f"{ROWS} rows", lambda sizes: (ceil_div(sizes["rows"], ROWS), 1))


KERNEL = add_rms_norm
