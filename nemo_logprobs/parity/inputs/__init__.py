"""Read the rollouts, and decide which tokens to compare under which distribution."""
