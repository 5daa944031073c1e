"""Metal's one target. IREE translates its SPIR-V to Metal's language, which the device then compiles."""

from anychip.core.target import IreeTarget, Loops, Spirv

TARGETS = (
    IreeTarget(
        "metal",
        kernels=(Spirv(),),
        lacks=frozenset({"bf16", "f64"}),
        flags=(
            "--iree-hal-target-device=metal",
            "--iree-metal-compile-to-metallib=false",
            "--iree-stream-resource-index-bits=32",
        ),
        loops=Loops.on_gpu("all", "spirv_pipeline", 64),
    ),
)
