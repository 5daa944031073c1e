"""The adapter to IREE's runtime, on which the built-in backends' devices stand. Nothing else imports that runtime."""
