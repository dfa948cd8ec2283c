"""Figures of results.

Measurements import these modules for their views, and Matplotlib takes a third of a second to
import. So the modules that draw import it inside their functions.
"""
