"""The stored decay modes of the long-lived fission products."""

import numpy as np
import pytest

from nuctl.reactor.long_lived_products import read_decay_modes
from nuctl.spectra.isotopes import KNOWN_ISOTOPES
from nuctl.summation.delayed import delayed_spectra


@pytest.mark.slow
def test_stored_decay_modes_match_the_summation():
    """If this fails after a change to the summation, run `write_decay_modes.py`."""
    energy_mev = np.linspace(0, 15, 701)
    rates, spectra = read_decay_modes(energy_mev, KNOWN_ISOTOPES)
    expected_rates, expected_spectra = delayed_spectra(energy_mev, KNOWN_ISOTOPES)
    assert rates == pytest.approx(expected_rates, rel=1e-12)
    np.testing.assert_allclose(spectra, expected_spectra, rtol=0, atol=1e-6 * expected_spectra.max())
