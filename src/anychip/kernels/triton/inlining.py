"""Prologues and epilogues in the Triton kernels: when they pay, and the kernel that calls them."""

from collections.abc import Sequence

from anychip.core.dtypes import NUMPY
from anychip.core.records import replace
from anychip.core.shapes import Product
from anychip.core.target import TritonChip
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.loops.indices import ONE, Division, Index, Loop
from anychip.kernels.loops.inlining import OUT, Host, Inlined
from anychip.kernels.loops.nest import Choice, Guard, Load, work_of
from anychip.kernels.sites import Attention, Convolution, Linear, Site, Size
from anychip.kernels.triton import jit, matmul, planner
from anychip.kernels.triton.fitting import first_fit
from anychip.kernels.triton.nest_values import TYPES, Values, held_as
from anychip.kernels.triton.plan import KernelPlan, source

_MAX_INPUTS = 5
_DEEP = 2048  # inputs of a product that takes so long that only the quickest kernel will do


def gains(site: Site, launch: Launch, inlined: Sequence[Inlined], chip: TritonChip) -> bool:
    return all(_is_light(site, each) for each in inlined) and bool(hosts(site, launch.config, inlined, chip))


def inline(site: Site, launch: Launch, inlined: Sequence[Inlined], chip: TritonChip) -> Launch:
    plans = (wrapped(plan, inlined) for plan in hosts(site, launch.config, inlined, chip))
    found = first_fit(plans, chip)
    assert found is not None, "the smallest tiling always fits"
    dims = {argument: Product(1, (name,)) for each in inlined for name, argument in each.sizes.items()}
    return replace(found, dims=dims)


def _is_light(site: Site, inlined: Inlined) -> bool:
    """A heavy kernel has few registers to spare, and few threads to hide a load's latency."""
    nest, wide = inlined.nest, inlined.wide_loads
    both, column = {*nest.rows.loops[-2:]}, nest.rows.loops[-1]
    work = sum(work_of(each) for each in nest.expressions if both <= each.loops)
    if len(inlined.inputs) > _MAX_INPUTS:
        return False
    if isinstance(site, Attention):
        return len(wide) <= (2 if inlined.shared else 5) and work <= (12 if inlined.shared else 40)
    if not all(_runs_along(index, column) for index in (*(x.index for x in wide), *(x.index for x in nest.stores))):
        return False
    if inlined.buffer == OUT:
        return len(wide) <= 3 and len(inlined.streams) <= 2 and len(nest.stores) <= 2 and work <= 64
    is_plain = not any(isinstance(each, Choice) for each in nest.expressions)
    is_narrow = NUMPY[site.dtype].itemsize == 2 and all(load.dtype == site.dtype for load in wide)
    return is_plain and is_narrow and not inlined.shared and len(inlined.streams) == 1 and len(wide) <= 2 and work <= 12


def _runs_along(index: Index, column: Loop) -> bool:
    """Whether neighbouring columns are neighbours in memory, in runs that fill whole vectors."""
    runs = (x for x in index.atoms if isinstance(x, Division) and x.remainder and x.numerator.sole == column)
    return index.stride(column) == ONE or any(
        isinstance(x.divisor, int) and x.divisor % 8 == 0 and index.coefficient(x) == ONE for x in runs
    )


def hosts(site: Site, config: str, inlined: Sequence[Inlined], chip: TritonChip) -> list[KernelPlan]:
    """The plans that can call them, with `config` first."""
    plans = planner.plans(site, chip)
    assert not isinstance(plans, Declined)
    first, *_ = plans = sorted(plans, key=lambda plan: plan.config != config)
    able = [plan for plan in plans if all(_can_call(plan, each) for each in inlined)]
    is_deep = isinstance(site, Linear | Convolution) and matmul.depth(site) > _DEEP
    return [] if is_deep and able[:1] != [first] else able


def _can_call(plan: KernelPlan, inlined: Inlined) -> bool:
    constants, stores = plan.constants, inlined.nest.stores
    if inlined.buffer == "mask":
        return True
    if inlined.buffer == "x":  # each tile of a row would compute it again
        once = constants["N"] >= constants["OUTPUTS"] * (2 if constants["ORDER"] == "gated" else 1)  # type: ignore[operator]
        is_dense = plan.kernel == "matmul" or bool(constants.get("POINTWISE"))
        return once and is_dense and not constants["RESIDENT"] and constants["N"] != 256
    if plan.in_gluon:
        in_place = [(each.index, each.dtype) for each in stores] == [(inlined.place, plan.buffers[OUT])]
        return in_place and len(inlined.streams) <= bool(_staged(plan, inlined))
    return plan.kernel == "windows" or constants["N"] != 256 or not inlined.wide_loads


def _staged(plan: KernelPlan, inlined: Inlined) -> Load | None:
    """A load that the Gluon kernel makes through the idle path of its residual."""
    is_idle = plan.in_gluon and not plan.buffers["residual"] and not plan.constants["ORDER"]
    like = (x for x in inlined.streams if (x.index, x.dtype, x.guards) == (inlined.place, plan.buffers[OUT], ()))
    return next(like, None) if is_idle else None


def wrapped(plan: KernelPlan, inlined: Sequence[Inlined]) -> KernelPlan:
    """A kernel that passes the generated functions to the plan's, in place of buffers."""
    passed = {name: name for name in (*plan.buffers, *plan.sizes, *plan.constants)}
    names, replaced = list(plan.buffers), {each.buffer for each in inlined}
    inputs, results, scratch = (
        {name: plan.buffers[name] for name in part if name not in replaced}
        for part in (names[: names.index(OUT)], [OUT], names[names.index(OUT) + 1 :])
    )
    sizes, functions = dict(plan.sizes), {}
    for each in inlined:
        staged = _staged(plan, each)
        own = {f"out{n}": store.dtype for n, store in enumerate(each.nest.stores) if each.given}
        inputs |= {name: each.nest.inputs[n] for name, n in each.inputs.items()}
        results |= own
        sizes |= dict.fromkeys(each.sizes.values(), Size())
        name = f"{each.buffer}_function"
        text = _Function(each).text(
            name, [x for x in (each.given, staged) if x], stores=bool(own) and not plan.in_gluon
        )
        functions[name] = jit.function(name, text)
        arguments = "".join(f"{argument}, " for argument in (*own, *each.inputs, *each.sizes.values()))
        kind = f"tl.pointer_type(tl.{TYPES[plan.buffers[each.buffer] or '']})"
        passed[each.buffer] = f"Inlined({name}, ({arguments}), {kind})"
        passed |= {"residual": f"{OUT}_in{staged.buffer}", "ORDER": "'given'"} if staged else {}
    buffers = inputs | results | scratch
    parameters = ", ".join([*buffers, *sizes, *(f"{name}: tl.constexpr" for name in plan.constants)])
    text = f"def {plan.kernel}({parameters}):\n    host({', '.join(map('='.join, passed.items()))})\n"
    function = jit.function(plan.kernel, text, plan.in_gluon, host=source(plan.kernel), **functions)
    notes = [{OUT: "an epilogue", "mask": "a computed mask"}.get(each.buffer, "a prologue") for each in inlined]
    config = f"{plan.config}, with {' and '.join(notes)}"
    return replace(
        plan, config=config, buffers=buffers, sizes=sizes, function=function, generated=True, results=tuple(results)
    )


class _Function(Values):
    """The text of a function that is called as `sources.inlined.Inlined` says."""

    def __init__(self, inlined: Inlined):
        super().__init__(inlined.nest, inlined.sizes)
        self._inlined = inlined

    def text(self, name: str, given: Sequence[Load], stores: bool) -> str:
        nest, inlined = self._nest, self._inlined
        results = [f"out{n}" for n in range(len(nest.stores) if given else 0)]
        for n, argument in enumerate([*results, *(f"in{n}" for n in inlined.inputs.values()), *self._sizes.values()]):
            self._line(f"{argument} = arguments[{n}]{'.to(tl.int64)' * (argument in self._sizes.values())}")
        for n, loop in enumerate(nest.rows.loops):
            self._known[loop] = self._let(f"at[{n}].to({self._integer})")
        self._masks = {loop: f"inside[{n}]" for n, loop in enumerate(nest.rows.loops[-2:])}
        for n, load in enumerate(given):
            self._known[load] = self._let(f"given[{n}].to({held_as(load.dtype)})")
        for store in nest.stores if stores else ():
            self._store(store)
        if not stores:
            self._line(f"return {self._value(nest.stores[0].unrounded)}.to(tl.{TYPES[nest.stores[0].dtype]})")
        return "\n".join([f"def {name}(given, at, inside, arguments):", *self._lines, ""])

    def _access(self, name: str, index: Index, loops: frozenset[Loop], guards: Sequence[Guard] = ()) -> tuple[str, str]:
        masks = [*(mask for loop, mask in self._masks.items() if mask and loop in loops), *map(self._holds, guards)]
        place, mask = f"{name} + {self._index(index)}", " & ".join(masks)
        return f"{place} + ({mask}).to(tl.int32) * 0" if guards else place, mask  # a lone address takes no block's mask

    def _number(self, number: int, kind: str) -> str:
        return f"tl.cast({number}, {kind})"


HOST = Host(gains, inline)
