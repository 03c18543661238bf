"""Configs, run folders, Brax's trainers, and the policies that come out."""
