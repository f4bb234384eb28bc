"""Inference for models that are linear in their parameters: the likelihood, its minimum, MCMC and toys."""
