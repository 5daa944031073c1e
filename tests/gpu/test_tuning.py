"""`anychip.tune` times configurations on the device, and a file with other configurations gives the same results."""

import pytest
import torch
from helpers.harness import assert_same

import anychip
from anychip import kernels
from anychip.core.records import replace
from anychip.kernels.tuning_table import TuningRecord, TuningTable
from anychip.targets import TARGETS
from anychip.tuning import calls

pytestmark = pytest.mark.backends("cpu", "cuda")
AT = [{"rows": 300}]


def layers():
    return torch.nn.Sequential(torch.nn.Linear(640, 384), torch.nn.GELU(), torch.nn.Linear(384, 640)).eval()


def untuned(module, targets):
    return anychip.compile(module, torch.randn(5, 640), None, ({0: torch.export.Dim("rows")},), targets, "f16")


def test_tuning_times_each_site(device, built):
    table = anychip.tune(built("untuned", lambda targets: untuned(layers(), targets)), device, at=AT, seconds=20)
    assert len(table.records) == 2
    assert all(len(record.measured["tried"]) > 1 for record in table.records)


@torch.no_grad()
def test_a_tuned_file_is_right_at_and_around_its_sizes(device, built):
    """Building cannot wait for the device's times, so each site gets its second configuration."""

    def compile(targets):
        artifact, records = untuned(module, targets), []
        for code in artifact.main.modules:
            for each in calls.of_sites([artifact.main], code.target, {"forward": AT}, ["forward"]):
                config = list(kernels.candidates(each.site, TARGETS[code.target]))[1]
                records.append(replace(TuningRecord.of(each.site, TARGETS[code.target], config), reach=each.reach))
        tuned = anychip.compile(artifact, tuning=TuningTable(records))
        assert all(new.sites != artifact.main.module(new.target).sites for new in tuned.main.modules)
        return tuned

    module = layers()
    model = anychip.load(built("tuned", compile), device, module.state_dict())
    for rows in (1, 16, 194, 195, 196, 300, 404, 405, 406, 3000):
        x = torch.randn(rows, 640).half()
        assert_same(model(x), module(x.float()).half())
