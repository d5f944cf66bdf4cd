"""Proposers of drafts: their halves in the core, which import no torch, and in the workers."""
