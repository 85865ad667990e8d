"""`check`: a dry run of a pipeline, in which every method is made to act."""
