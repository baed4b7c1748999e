from pathlib import Path

from tests.support import run_python


def test_a_policy_under_a_mirrored_strategy():
    tests = Path(__file__).with_name("on_three_devices.py")
    assert " passed" in run_python("-m", "pytest", "-q", tests, timeout=900).stdout
