"""Physics-independent statistics: random numbers, ensemble statistics and Markov chains."""
