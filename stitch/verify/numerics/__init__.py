"""The references, and the numeric rule that compares a candidate with them."""
