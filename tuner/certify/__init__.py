"""Decides whether an SLO holds at a rate, and writes the certificate."""
