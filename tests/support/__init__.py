"""Reference implementations, data generators and helpers that tests share."""
