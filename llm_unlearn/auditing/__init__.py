"""What the audit asks of one model: TOFU's questions, attacks, and distances."""
