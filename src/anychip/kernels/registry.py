"""The registry: for each op and kernel family, the kernel that implements it.

A kernel registers in its own file, and a family's files are imported when a target first asks for that family:

    @register(Rotary, "vector", supports=[FLOATS])
    def rotary(site: Rotary, unit: VectorUnit) -> Launch | Declined: ...

A site is offered to a target's families in their order. Users' kernels are given for one compile, and not registered.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

from anychip.core.target import KernelFamily, Target
from anychip.kernels import features
from anychip.kernels.launch import Candidates, Declined, DeclinedError, Launch
from anychip.kernels.sites import Call, Site, fields_of

Build = Callable[[Any, Any], Launch | Declined]  # gets the site, and the target's `KernelFamily`
Split = Callable[[Any, Any], Sequence[Site]]
Configs = Callable[[Any, Any], Candidates]
Hardware = Target | KernelFamily
_B = TypeVar("_B", bound=Build)


@dataclass(frozen=True)
class Kernel:
    """One op's implementation in one family."""

    family: str
    build: Build
    supports: frozenset[str] | None  # its features, or `None` for a user's kernel that examines the call itself
    version: int = 1  # raise it when a change makes the times in tuning files meaningless
    split: Split | None = None  # gives a site's bands or stages, or none if one launch serves it
    configs: Configs | None = None  # gives the configurations that a tuner may try

    def decline(self, site: Site | Call) -> Declined | None:
        """A reason to decline that is known without building anything."""
        if self.supports is not None and (unlisted := features.decline_unlisted(site, self.family, self.supports)):
            return unlisted
        return Declined(f"there is nothing to compute: {name} is 0") if (name := site.empty_size) else None

    def offer(self, site: Site | Call, family: KernelFamily, choice: str | None = None) -> Launch | Declined:
        try:
            tuned = self.configs(site, family).get(choice) if choice and self.configs else None
            return (tuned and tuned()) or self.build(site, family)
        except DeclinedError as error:
            return Declined(str(error))

    def parts(self, site: Site | Call, family: KernelFamily) -> list[Site]:
        return list(self.split(site, family)) if self.split else []


_KERNELS: dict[tuple[str, str], Kernel] = {}  # by op and family


def register(
    op: type[Site],
    family: str,
    *,
    supports: Iterable[str],
    version: int = 1,
    split: Split | None = None,
    configs: Configs | None = None,
) -> Callable[[_B], _B]:
    """A decorator that makes a function the kernel for the site class `op` in `family`."""
    listed = features.expanded(supports)
    named = {feature.partition("=")[0].partition(".")[0] for feature in listed}
    if unknown := named - {field.name for field in fields_of(op)}:
        raise TypeError(f"A {family} kernel lists {min(unknown)!r}, which is not a field of {op.__name__}.")

    def decorate(build: _B) -> _B:
        key = str(op.__struct_config__.tag), family
        if key in _KERNELS:
            raise TypeError(f"{op.__name__} already has a {family} kernel. Register this one in a family of its own.")
        _KERNELS[key] = Kernel(family, build, listed, version, split, configs)
        return build

    return decorate


def kernel(family: str, *, supports: Iterable[str]) -> Callable[[Build], Kernel]:
    """A decorator that makes a function a `Kernel` for a user's op, to be listed in its `Operator`."""
    return lambda build: Kernel(family, build, features.expanded([supports] if isinstance(supports, str) else supports))


@functools.cache
def _import_kernels(package: str) -> None:
    for module in pkgutil.iter_modules(getattr(import_module(package), "__path__", ())):
        import_module(f"{package}.{module.name}")


def find(
    site: Site | Call, hardware: Hardware, given: Sequence[Kernel] = ()
) -> list[tuple[Kernel, KernelFamily]] | Declined:
    """The kernels that support the site's features, in order of preference, or the reason why there is none."""
    if isinstance(hardware, Target) and hardware.plain:
        return Declined("built on the plain path")
    families = hardware.kernels if isinstance(hardware, Target) else (hardware,)
    if not families:
        return Declined(f"there are no kernels for {hardware.name}")
    found, reasons = [], []
    for family in families:
        _import_kernels(family.package)
        for each in (*given, _KERNELS.get((site.op, family.name))):
            if each is None or each.family != family.name:
                continue
            if declined := each.decline(site):
                reasons.append(declined.reason)
            else:
                found.append((each, family))
    names = " or ".join(family.name for family in families)
    return found or Declined("; ".join(dict.fromkeys(reasons)) or f"it has no {names} kernel")


def offer(
    site: Site | Call, hardware: Hardware, choice: str | None = None, given: Sequence[Kernel] = ()
) -> Launch | Declined:
    """Code for `site`: in the configuration `choice` if there is such a one, and otherwise in the usual one."""
    found = find(site, hardware, given)
    if isinstance(found, Declined):
        return found
    (first, family), *others = found
    answer = first.offer(site, family, choice)
    if isinstance(answer, Launch) or getattr(site, "band", None):  # a site's bands share its weights' layout
        return answer
    # The site was split as the first kernel asked, so another can step in only if it needs no split of its own.
    later = (each.offer(site, its_family) for each, its_family in others if not each.parts(site, its_family))
    return next((each for each in later if isinstance(each, Launch)), answer)


def _preferred(site: Site, hardware: Hardware) -> tuple[Kernel, KernelFamily] | tuple[None, None]:
    found = find(site, hardware)
    return (None, None) if isinstance(found, Declined) else found[0]


def bands(site: Site, hardware: Hardware) -> list[Site]:
    """`site` itself, or where its best configuration depends on a dynamic size, a copy for each band of that size.

    A site that takes several launches has a copy for each of those stages.
    """
    found, family = _preferred(site, hardware)
    return (found.parts(site, family) if found and family else []) or [site]


def candidates(site: Site, hardware: Hardware) -> Candidates:
    """The configurations that a tuner may try in place of the usual one."""
    found, family = _preferred(site, hardware)
    return found.configs(site, family) if found and found.configs else {}


def version(site: Site, hardware: Hardware) -> int | None:
    """The declared version of the site's kernel, if it has one."""
    found, _ = _preferred(site, hardware)
    return found.version if found else None
