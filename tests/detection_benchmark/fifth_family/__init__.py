"""The blind test family: pipeline bugs and sound predictions.

The cases were written without reading the checker's rules or running it. The labels are model-labelled.
"""
