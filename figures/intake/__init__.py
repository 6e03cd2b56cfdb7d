"""The write path for figures: authenticate, parse, rate-limit, validate, store and respond."""
