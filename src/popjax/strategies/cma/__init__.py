"""CMA-ES, with a full or a diagonal covariance."""
