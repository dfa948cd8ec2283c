"""Joins the stored results of many runs into one Dataset, fits curves along it, and draws both."""
