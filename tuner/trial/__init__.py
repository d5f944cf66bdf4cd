"""Measurements on a real server, which the search, calibration and certification share."""
