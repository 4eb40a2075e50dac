"""Judging another backend against the reference: which tap is wrong, and why."""
