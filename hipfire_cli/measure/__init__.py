"""Scoring, benchmarking and calibration."""
