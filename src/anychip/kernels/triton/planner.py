"""Make a kernel of a function that lists a site's plans: the first that fits is used, and a tuner tries the rest."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from anychip.core.records import replace
from anychip.core.target import TritonChip
from anychip.kernels import registry
from anychip.kernels.launch import Candidates, Declined, Launch
from anychip.kernels.sites import Band, Site
from anychip.kernels.triton import shipped
from anychip.kernels.triton.compiler import compile_plan
from anychip.kernels.triton.fitting import first_fit
from anychip.kernels.triton.plan import KernelPlan, is_hopper
from anychip.support.progress import log

Estimate = Callable[[Any, TritonChip], list[KernelPlan] | Declined]
_E = TypeVar("_E", bound=Estimate)


@dataclass(frozen=True)
class Planner:
    """The registered kernel that is made of a function which lists plans."""

    estimate: Estimate  # the ways to run a site, the likely quickest first
    parts: registry.Split | None

    def plans(self, site: Site, chip: TritonChip) -> list[KernelPlan] | Declined:
        """The plans as estimated, but with one that was measured to be quicker first."""
        if not chip.is_amd and int(chip.arch) < 80:
            return Declined(f"the Triton kernels need sm_80 or newer, not sm_{chip.arch}")
        ways = self.estimate(site, chip)
        if isinstance(ways, Declined) or not is_hopper(chip):
            return ways
        measured = shipped.choice(site)
        return sorted(ways, key=lambda plan: plan.config != measured)

    def __call__(self, site: Site, chip: TritonChip) -> Launch | Declined:
        """Code for `site` in the best configuration that fits `chip`, or the reason why there is none."""
        ways = self.plans(site, chip)
        if isinstance(ways, Declined):
            return ways
        if find_spec("triton") is None:
            return Declined("Triton is not installed")
        launch = first_fit(ways, chip, _compile_or_pass_over)
        return launch or Declined(f"no configuration fits in {chip.shared_memory} bytes of shared memory")

    def split(self, site: Site, chip: TritonChip) -> Sequence[Site]:
        return self.parts(site, chip) if self.parts and not isinstance(self.plans(site, chip), Declined) else []

    def configs(self, site: Site, chip: TritonChip) -> Candidates:
        ways = self.plans(site, chip)
        if isinstance(ways, Declined) or len(ways) == 1 or find_spec("triton") is None:
            return {}
        return {plan.config: partial(compile_plan, plan, chip) for plan in ways}


def _compile_or_pass_over(plan: KernelPlan, chip: TritonChip) -> Launch | None:
    try:
        return compile_plan(plan, chip)
    except Exception as error:
        if not plan.in_gluon:
            raise
        log.warning(
            "This Triton cannot compile %s (%s), so a slower kernel is used.", plan.kernel, type(error).__name__
        )
        return None


def register_plans(
    op: type[Site],
    *,
    supports: Iterable[str],
    version: int = 1,
    split: registry.Split | None = None,
    tunable: bool = False,
) -> Callable[[_E], _E]:
    """As `registry.register`, for a function that gives plans."""

    def decorate(estimate: _E) -> _E:
        planner = Planner(estimate, split)
        configs = planner.configs if tunable else None
        registry.register(op, "triton", supports=supports, version=version, split=planner.split, configs=configs)(
            planner
        )
        return estimate

    return decorate


def in_bands(site: Any, bands: Iterable[Band]) -> list[Site]:
    return [replace(site, band=band) for band in bands]


def plans(site: Site, chip: TritonChip) -> list[KernelPlan] | Declined:
    """The registered kernel's plans, for Triton's interpreter and for checks on a GPU."""
    found = registry.find(site, chip)
    if isinstance(found, Declined):
        return found
    planner = found[0][0].build
    assert isinstance(planner, Planner)
    return planner.plans(site, chip)
