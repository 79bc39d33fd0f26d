"""A view for each result: answers, an evaluation, a comparison and a sweep."""
