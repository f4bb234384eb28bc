"""The physics of a reactor experiment, from the fuel cycle to the counts."""
