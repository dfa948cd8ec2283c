"""How figures look.

Matplotlib takes a third of a second to import, so the modules that draw import it inside their functions.
"""
