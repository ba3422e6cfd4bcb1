"""One folder and one curve over all attempts, as TensorBoard's own reader sees them."""

import pytest

import tracking
from tracking import boards, curve, draws

apart = pytest.fixture(tracking.apart, autouse=True)


@pytest.mark.parametrize("where", ["before", "inside"])
def test_one_folder_and_no_doubled_curve_on_any_axis(launch, folder, where):
    launch(draws, folder, where, save_every=10, simulate="KILL@15").expect(-9)
    launch(draws, folder, where, simulate="TERM@12").expect(75)
    launch(draws, folder, where).expect(0)
    train, pair, val = boards()
    assert curve(train, "from 0") == list(range(16))
    assert curve(train, "by tokens") == list(range(1000, 17000, 1000))
    assert curve(pair, "pair") == list(range(1, 17))
    assert curve(val, "by epoch") == [1, 2, 3]
