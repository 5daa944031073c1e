"""The op's kernel for Vulkan and Metal: a shader with a workgroup for each row."""

from anychip.extend import Declined, Shader, ceil_div, kernel, product, sqrt

THREADS = 64


@kernel("spirv", supports=["dtype=f32|f16|bf16", "eps"])
def add_rms_norm(site, _):
    *leading, width = shape = site.inputs["x"].shape
    if not isinstance(width, int) or (site.inputs["residual"].shape, site.inputs["weight"].shape) != (shape, (width,)):
        return Declined("it needs a fixed width, and does not broadcast")

    f = Shader({"rows": product(leading)}, THREADS)
    x, residual, weight = (f.buffer(name, site.inputs[name].dtype) for name in ("x", "residual", "weight"))
    normed, total = f.buffer("normed", site.results[0].dtype), f.buffer("total", site.results[1].dtype)
    partial_sums = f.shared(THREADS, vectors=False)

    with f.workgroup(f.size("rows")) as row:
        start, squares = row * width, [f.scalar(0.0)]
        for column in f.range(f.thread, width, THREADS, carry=squares):
            value = x.load(start + column) + residual.load(start + column)
            total.store(start + column, value)
            squares[0] += value * value
        partial_sums.store(f.thread, squares[0])
        f.barrier()
        scale = 1 / sqrt(sum(partial_sums.load(n) for n in range(THREADS)) / width + site.attributes["eps"])
        for column in f.range(f.thread, width, THREADS):
            value = x.load(start + column) + residual.load(start + column)
            normed.store(start + column, value * scale * weight.load(column))

    steps = 2 * (ceil_div(width, THREADS) + 1)
    return f.finish("add_rms_norm", f"{THREADS} threads", lambda sizes: sizes["rows"], steps, results=2)


KERNEL = add_rms_norm
