"""The screening pipeline: plan, filter or score, recheck, calibrate and collect."""
