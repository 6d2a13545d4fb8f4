"""Low-precision filters that exclude most pairs of a screen, with no false negatives."""
