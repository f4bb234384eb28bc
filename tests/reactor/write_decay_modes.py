"""Writes nuctl/reactor/decay_modes.npz from the default summation. Run it whenever that summation changes."""

import numpy as np

from nuctl.reactor.long_lived_products import DECAY_MODES_FILE
from nuctl.spectra.isotopes import KNOWN_ISOTOPES
from nuctl.summation.delayed import BIN_WIDTH_MEV, delayed_spectra

if __name__ == "__main__":
    energy_mev = np.arange(BIN_WIDTH_MEV / 2, 13, BIN_WIDTH_MEV)
    rates_per_day, spectra = delayed_spectra(energy_mev, KNOWN_ISOTOPES)
    by_isotope = dict(zip(KNOWN_ISOTOPES, spectra.astype(np.float32), strict=True))
    np.savez_compressed(DECAY_MODES_FILE, energy_mev=energy_mev, rates_per_day=rates_per_day, **by_isotope)
