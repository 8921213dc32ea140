"""The state-space model of counts by site and time.

For site i and column j, the model is a zero-inflated negative binomial mixed model:

    count_ij ~ occupied_ij * NegativeBinomial(mean_ij, size_i)
    log mean_ij = offset_ij + (global effects)_ij + f_ij

The global effects are those of the years, the regions and the covariates. The site's latent value
f is the sum of a random intercept, a random trend, a low-rank interaction and Ornstein-Uhlenbeck
processes. Each site belongs to a latent class, which sets its size, its process variance and the
Markov chain of `occupied`. A Kalman smoother computes each site's variational posterior.
"""
