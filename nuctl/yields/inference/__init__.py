"""The likelihood, the Laplace approximation and the Markov chains of a yield evaluation."""
