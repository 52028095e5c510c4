"""The derivative of a solve."""
