"""The eighth tuning family. It was written without sight of the rules, and then tuned on. It is model-labelled."""
