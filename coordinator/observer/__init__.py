"""Observes the ranks of one host from outside, whoever started them."""
