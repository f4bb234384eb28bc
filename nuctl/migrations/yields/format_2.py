"""The discrepancy model with which nuctl 0.2.0 predicted from a prior. Do not change it."""

# The prior width of each term, in the order of the random numbers.
PRIOR_TERM_WIDTHS = {
    "library's shares": 1.0,
    "mass curve": 0.08,
    "mass curve, change": 0.04,
    "mirrored mass curve": 0.05,
    "single masses": 0.05,
    "single masses, change": 0.02,
    "charge polarisation": 0.08,
    "charge polarisation, change": 0.15,
    "charge polarisation of all masses": 0.2,
    "charge width, change": 0.04,
    "charge width of all masses": 0.1,
    "staggering, change": 0.04,
    "single products, change": 0.15,
    "library's isomeric ratios": 1.0,
    "isomeric ratios, change": 0.4,
}
