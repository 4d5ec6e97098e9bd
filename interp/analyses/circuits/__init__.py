"""Finding the edges that carry a behaviour, and measuring how much of it they give."""
