from dataclasses import asdict

import pytest
import yaml

from stitch.errors import UsageError
from stitch.target.calibration import H100, load_calibration
from stitch.target.spec import Target

FEATURES = ("tma", "wgmma", "clusters", "pdl", "fp8")


@pytest.mark.parametrize(
    ("arch", "features", "kilobytes"),
    [
        ("sm_80", set(), 99),
        ("sm_86", set(), 99),
        ("sm_89", {"fp8"}, 99),
        ("sm_90", set(FEATURES), 227),
        ("sm_90a", set(FEATURES), 227),
        ("sm_100", {"pdl", "fp8"}, 99),
        ("sm_120", {"pdl", "fp8"}, 99),
    ],
)
def test_features_and_limits_follow_the_arch(arch, features, kilobytes):
    target = Target().model_copy(update={"arch": arch})
    assert {feature for feature in FEATURES if target.has(feature)} == features
    assert target.has("pdl", "fp8") == (features >= {"pdl", "fp8"})
    assert target.limits.shared_bytes == kilobytes * 1024


def test_an_older_gpu_is_refused():
    with pytest.raises(UsageError, match="sm_75"):
        Target(arch="sm_75").has("tma")


def test_a_report_stores_the_gpu_and_not_the_calibration():
    assert list(Target().model_dump()) == [
        "name", "arch", "sm_count", "bandwidth", "half_flops", "tf32_flops", "fp32_flops", "measured",
    ]  # fmt: skip


def test_every_constant_names_its_measurement():
    data = yaml.safe_load(H100.read_text())
    for group, constants in asdict(load_calibration()).items():
        assert all(value > 0 and data[group][name]["measurement"] for name, value in constants.items())
