"""Quantize, measure and benchmark, as library functions."""
