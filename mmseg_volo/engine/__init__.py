"""MMEngine's Runner, with our loops, checkpoints, optimisers and metric."""
