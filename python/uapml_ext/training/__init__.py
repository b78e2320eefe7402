"""Meta-training, evaluation, and the runs that they share on disk.

Nothing is imported here, so that the command line can read `options` without loading torch.
"""
