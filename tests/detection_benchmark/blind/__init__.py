"""The blind test family. It was written without sight of the rules, and is model-labelled."""
