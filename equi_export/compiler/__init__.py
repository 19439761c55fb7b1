"""From a model to a verified package. `pipeline.py` has the stages in order."""
