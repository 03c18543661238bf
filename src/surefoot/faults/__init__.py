"""What counts as a fault, and the records that let one be replayed."""
