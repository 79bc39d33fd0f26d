"""The trl engine. Every import of TRL is here."""
