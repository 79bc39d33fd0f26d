"""Images in prompts: from cells to files, their places in messages, and the tokens that they become."""
