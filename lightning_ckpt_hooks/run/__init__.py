"""One call of `fit`, `validate` or `test`: its services and subscriptions. It knows no feature."""
