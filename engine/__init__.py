"""Graphs, their meaning, their rewrites, and the runtime that turns them into kernel calls."""
