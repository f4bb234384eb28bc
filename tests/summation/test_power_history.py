import numpy as np
import pytest

import nuctl
from nuctl.errors import InputError
from nuctl.summation.irradiation import read_power_history

DAYS, POWER = [200, 30, 10, 210], [1, 0, 0.6, 1]


@pytest.mark.parametrize(
    "text",
    [
        "days,power\n200,1\n30,0\n10,0.6\n210,1",
        "days,power (%)\n200,100\n30,0\n10,60\n210,100",
        "days,power\n200,100%\n30,0%\n10,60%\n210,100%",
        "days,Power [MWth]\n200,2900\n30,0\n10,1740\n210,2900",
        "days,power_gw\n200,2.9\n30,0\n10,1.74\n210,2.9",
        "duration,power\nh,MW\n4800,2900\n720,0\n240,1740\n5040,2900",
        "elapsed_days,power\n200,1\n230,0\n240,0.6\n450,1",
    ],
)
def test_equivalent_power_histories_give_the_same_periods(tmp_path, text):
    (tmp_path / "history.csv").write_text(text)
    irradiation = read_power_history(tmp_path / "history.csv")
    assert irradiation.days == pytest.approx(DAYS)
    assert irradiation.power == pytest.approx(POWER)


@pytest.mark.parametrize("nominal_power", [100, 2900, 2.9])
def test_power_without_its_unit_is_rejected(nominal_power):
    with pytest.raises(InputError, match=r"row 0: power is .* 'power \(%\)' or 'power \(MW\)'"):
        nuctl.sum_spectra(power_history={"days": DAYS, "power": nominal_power * np.array(POWER)})


def test_rising_days_need_an_unambiguous_heading():
    day_numbers, power = np.arange(1, 31), np.ones(30)
    with pytest.raises(InputError, match=r"'days' rises in each of 30 rows.* elapsed_days .* duration"):
        nuctl.sum_spectra(power_history={"days": day_numbers, "power": power})
    assert read_power_history({"elapsed_days": day_numbers, "power": power}).total_days == 30
    assert read_power_history({"duration": day_numbers, "power": power}).total_days == 465
    with pytest.raises(InputError, match="row 1: elapsed_days must be strictly increasing"):
        read_power_history({"elapsed_days": DAYS, "power": POWER})
