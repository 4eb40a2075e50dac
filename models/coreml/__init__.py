"""Core ML programs: a compiled `.mlmodelc`, which holds `model.mil` and its weights."""
