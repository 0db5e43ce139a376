"""Starts new ranks under a living engine, whose requests then go on."""
