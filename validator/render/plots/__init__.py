"""Figures of the HTML pages. matplotlib is imported only when the first figure is rendered."""
